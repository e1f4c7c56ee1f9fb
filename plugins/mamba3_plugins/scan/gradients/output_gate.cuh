// The backward pass of the output norm, the gate and the sum over ranks, for one warp.
#pragma once
#include "scan/gradients/backward.cuh"

// A lane's elements of a head: adjacent on the tensor-core route, 32 apart on the general one. ROW_LANES
// share a row.
#if TENSOR
#include "scan/tensor/prepared.cuh"
constexpr int OWN_P = 2, ROW_LANES = ValueLanes::PAIRS;
DEVICE int own_p(int e) { return value_column() + e; }
DEVICE bool has_p(int e) { return has_column(own_p(e)); }
#else
constexpr int OWN_P = CEIL_DIV(P, 32), ROW_LANES = 32;
DEVICE int own_p(int e) { return 32 * e + lane_index(); }
DEVICE bool has_p(int e) { return P % 32 == 0 || own_p(e) < P; }
DEVICE float gate_sigmoid(float x) { return sigmoid(x); }
DEVICE int slice_index() { return 0; }
#endif
using Own = float[OWN_P];

// Writes the warp's sum of a parameter's gradient, at its offset in `params`.
DEVICE void store_sum(const auto& a, i64 segment, int offset, const Own& own) {
  EACH (e, OWN_P)
    if (const float sum = strided_sum<ROW_LANES>(own[e]); has_p(e) && lane_index() < ROW_LANES)
      row_sums_at(a, segment, warp_index() % SWEEP_WARPS)[offset + own_p(e)] = sum;
}

// Turns the gradient of normed = scale * y into that of y, given the row's mean of normed * d_normed.
DEVICE void through_norm(Own& gradient, const Own& normed, float scale, float mean) {
  EACH (e, OWN_P) gradient[e] = scale * (gradient[e] - normed[e] * mean);
}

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
  // One rank of one token, from y after the output norm but for its weight. Adds to dz, writes the gradient
  // of that y, and returns this lane's share of their dot product. Elements past P must be zero.
  DEVICE float add(const GateParameters& w, int r, const Own& y, const Own& z, const Own& d_out, Own& dz,
                   Own& dy) {
    float dot = 0;
    EACH (e, OWN_P) {
      const float input = z[e] * w.mimo_z[r][e], weighted = y[e] * w.norm[e],
                  d_term = d_out[e] * w.mimo_o[r][e];
      const float open = gate_sigmoid(input), gate = MAMBA2 ? 1 : input * open;
      const float d_input = MAMBA2 ? 0 : d_term * weighted * fmaf(gate, 1 - open, open),
                  d_weighted = d_term * gate;
      dz[e] = r ? fmaf(d_input, w.mimo_z[r][e], dz[e]) : d_input * w.mimo_z[r][e];
      if (MIMO) mimo_z[r][e] += d_input * z[e], mimo_o[r][e] += d_out[e] * weighted * gate;
      if (OUT_NORM) norm[e] += d_weighted * y[e];
      dy[e] = d_weighted * w.norm[e];
      dot = fmaf(dy[e], y[e], dot);
    }
    return dot;
  }

  DEVICE void store(const auto& a, i64 segment, int head) {
    if (OUT_NORM) store_sum(a, segment, Y_NORM + head * P, norm);
    if (MIMO)
      EACH (r, R) {
        store_sum(a, segment, MIMO_Z + (head * R + r) * P, mimo_z[r]);
        store_sum(a, segment, MIMO_O + (head * R + r) * P, mimo_o[r]);
      }
  }
};

// The gradients of x, mimo_x and D from those of each rank's v, for one warp.
struct ValueGradients {
  Own mimo_x[R];
  float skip;

  DEVICE void add(const Own& scale, int r, const Own& dv, const Own& x, Own& dx) {
    EACH (e, OWN_P) {
      dx[e] = fmaf(dv[e], scale[e], dx[e]);
      if (MIMO) mimo_x[r][e] = fmaf(dv[e], x[e], mimo_x[r][e]);
    }
  }

  DEVICE void store(const auto& a, i64 segment, int head) {
    skip = lane_sum(skip);
    if (lane_index() == 0)
      a.skip_sums[((segment * SWEEP_WARPS + warp_index()) * SLICES + slice_index()) * H + head] = skip;
    if (MIMO)
      EACH (r, R) store_sum(a, segment, MIMO_X + (head * R + r) * P, mimo_x[r]);
  }
};
