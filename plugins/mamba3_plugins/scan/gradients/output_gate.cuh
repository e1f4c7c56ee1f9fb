// The backward pass of the output norm, the gate and the sum over ranks, for one warp.
#pragma once
#include "scan/gradients/backward.cuh"

// A lane's elements of a head: adjacent on the tensor-core route, 32 apart on the general one.
constexpr int OWN_P = CEIL_DIV(P, 32);
DEVICE int own_p(int e) { return TENSOR ? 2 * lane_index() + e : 32 * e + lane_index(); }
DEVICE bool has_p(int e) { return P % 32 == 0 || own_p(e) < P; }
using Own = float[OWN_P];

struct GateParameters {
  Own mimo_z[R], mimo_o[R], norm;

  DEVICE void load(const auto& a, int head) {
    EACH (e, OWN_P) {
      const int p = has_p(e) ? own_p(e) : 0;
      EACH (r, R) mimo_z[r][e] = mimo(a, MIMO_Z, head, r, p), mimo_o[r][e] = mimo(a, MIMO_O, head, r, p);
      norm[e] = OUT_NORM ? a.params[Y_NORM + head * P + p] : 1;
    }
  }
};

// Sums the parameters' gradients over the tokens that this warp sees.
struct GateGradients : GateParameters {
  // One rank of one token: turns y into dy, and adds to dz. Elements past P must be zero.
  DEVICE void add(const GateParameters& w, int r, Own& y, const Own& z, const Own& d_out, Own& dz) {
    float squares = 0, along = 0;
    EACH (e, OWN_P) squares = fmaf(y[e], y[e], squares);
    const float scale = OUT_NORM ? inverse_sqrt(lane_sum(squares) / P + NORM_EPS) : 1;
    Own d_unit;
    EACH (e, OWN_P) {
      y[e] *= scale;
      const float input = z[e] * w.mimo_z[r][e], normed = y[e] * w.norm[e],
                  d_term = d_out[e] * w.mimo_o[r][e];
      const float open = TENSOR ? fmaf(0.5f, fast_tanh(0.5f * input), 0.5f) : sigmoid(input),
                  gate = MAMBA2 ? 1 : input * open;
      const float d_input = MAMBA2 ? 0 : d_term * normed * fmaf(gate, 1 - open, open),
                  d_normed = d_term * gate;
      dz[e] = r ? fmaf(d_input, w.mimo_z[r][e], dz[e]) : d_input * w.mimo_z[r][e];
      if (MIMO) mimo_z[r][e] += d_input * z[e], mimo_o[r][e] += d_out[e] * normed * gate;
      if (OUT_NORM) norm[e] += d_normed * y[e];
      d_unit[e] = d_normed * w.norm[e];
      along = fmaf(d_unit[e], y[e], along);
    }
    if (OUT_NORM) along = lane_sum(along) / P;
    EACH (e, OWN_P) y[e] = OUT_NORM ? scale * (d_unit[e] - y[e] * along) : d_unit[e];
  }

  DEVICE void store(const auto& a, i64 row, int head) {
    float* sums = row_sums_at(a, row, warp_index());
    EACH (e, OWN_P) {
      if (!has_p(e)) continue;
      if (OUT_NORM) sums[Y_NORM + head * P + own_p(e)] = norm[e];
      if (MIMO)
        EACH (r, R) {
          sums[MIMO_Z + (head * R + r) * P + own_p(e)] = mimo_z[r][e];
          sums[MIMO_O + (head * R + r) * P + own_p(e)] = mimo_o[r][e];
        }
    }
  }
};

// The gradients of x, mimo_x and D from those of each rank's v, for one warp.
struct ValueGradients {
  Own mimo_x[R];
  float skip;

  static DEVICE void load_scales(Own (&scales)[R], const auto& a, int head) {
    EACH (r, R)
      EACH (e, OWN_P) scales[r][e] = has_p(e) ? mimo(a, MIMO_X, head, r, own_p(e)) : 0;
  }

  DEVICE void add(const Own (&scales)[R], int r, const Own& dv, const Own& x, Own& dx) {
    EACH (e, OWN_P) {
      dx[e] = fmaf(dv[e], scales[r][e], dx[e]);
      if (MIMO) mimo_x[r][e] = fmaf(dv[e], x[e], mimo_x[r][e]);
    }
  }

  DEVICE void store(const auto& a, i64 row, int head) {
    float* sums = row_sums_at(a, row, warp_index());
    skip = lane_sum(skip);
    if (lane_index() == 0) sums[SKIP + head] = skip;
    if (MIMO)
      EACH (r, R)
        EACH (e, OWN_P)
          if (has_p(e)) sums[MIMO_X + (head * R + r) * P + own_p(e)] = mimo_x[r][e];
  }
};
