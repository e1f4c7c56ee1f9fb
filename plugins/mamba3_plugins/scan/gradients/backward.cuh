// The buffers of the backward pass. Each is written by one thread and summed in a fixed order. A buffer's
// accessor takes the Args of any kernel that has it. The kernels run in this order:
//
//   replay_*     runs the scan again, and takes d_out through the output gate to dy
//   reverse_*    runs backwards in time with dS, and writes dx and each head's dq and dk
//   state_grads  handles the incoming and outgoing state, at a row's first and last token
//   dt_grads, angle_grads and bc_grads finish d_proj, and parameter_grads adds up d_params
//
// The running sums, decay and theta, need no state for each token. With cross(a, b) = a_u b_w - a_w b_u over
// a pair, a token adds  q . dq - k . dk  to the gradient of every log(alpha) up to its own, and
// cross(q, dq) + cross(k, dk)  to that of every rotation. Summed over a long row, 16-bit rounding would swamp
// these, so the tensor-core route restarts the sums at each chunk's border, from S and dS there.
#pragma once
#include "scan/layer.cuh"

// K_LANES and N_LANES are K and N with their padding. Each of a head's SLICES has its own entries in `d_qk`,
// `d_theta` and `d_scalars`, for the later kernels to add up.

DEVICE float cross(float u, float w, float du, float dw) { return u * dw - w * du; }

// A row's spans of tokens get consecutive numbers from here, whether rows are padded or packed.
DEVICE i64 first_span(i64 first_token, i64 row, i64 span) { return first_token / span + row; }

DEVICE i64 count_tokens(const LayerArgs& a) { return a.starts ? a.time : a.batch * a.time; }
DEVICE i64 span_tokens(const LayerArgs& a) { return TENSOR ? 64 / R : a.time; }  // float32 needs no restart
DEVICE i64 count_spans(const LayerArgs& a) { return count_tokens(a) / span_tokens(a) + a.batch; }

DEVICE bool is_padding(const LayerArgs& a, i64 token) {
  if (token >= count_tokens(a)) return true;
  if (a.starts) return token < a.starts[0] || token >= a.starts[a.batch];
  return a.lengths && token % a.time >= find_extent(a, token / a.time).length;
}

// On the tensor-core route a thread holds every fourth pair. It stores STORED_RUN of them side by side.
constexpr int STORED_RUN = N_LANES == 16 ? 2 : 4;
DEVICE int place_of_pair(int pair) {
  return pair / (4 * STORED_RUN) * 4 * STORED_RUN + pair % 4 * STORED_RUN + pair / 4 % STORED_RUN;
}
DEVICE int pair_at_place(int place) {
  return place / (4 * STORED_RUN) * 4 * STORED_RUN + place % STORED_RUN * 4 + place / STORED_RUN % 4;
}

// `d_qk` is (tokens, R, H, SLICES, D_QK_SLICE): N_LANES of dk and then of dq, rotated back. This gives a
// head's first slice.
constexpr int D_QK_ROW = H * SLICES * D_QK_SLICE;
DEVICE T* d_qk_at(const auto& a, i64 token, int head, int is_q, int r) {
  return a.d_qk + (token * R + r) * D_QK_ROW + head * SLICES * D_QK_SLICE + is_q * N_LANES;
}

// Which element of the state dimension a place in `d_qk` holds: N or more for padding.
DEVICE int column_at(int place) {
  if (!TENSOR) return place;
  const int pair = pair_at_place(place / 2);
  return pair < N / 2 ? pair_index(pair, place % 2) : N;
}

// Element n of `vector`, rotated back by the angles `theta`.
DEVICE float rotated_back(const float* vector, const float* theta, int n) {
  const int half = MIMO ? n >= N / 2 : n % 2, j = MIMO ? n - half * (N / 2) : n / 2;
  if (j >= K) return vector[n];
  float u = vector[pair_index(j, 0)], w = vector[pair_index(j, 1)], sin, cos;
  small_sincos(theta[j], sin, cos);
  rotate(u, w, -sin, cos);
  return half ? w : u;
}

// `d_theta` is (tokens, H * SLICES, K_LANES).
DEVICE float* d_theta_at(const auto& a, i64 token, int head) {
  return a.d_theta + (token * H * SLICES + head) * K_LANES;
}
DEVICE int d_theta_place(int j) { return TENSOR && R == 1 ? place_of_pair(j) : j; }

// `d_scalars` is (H * SLICES, tokens) of these.
struct alignas(16) Scalars {
  float decay, gamma, next_carry;
};
DEVICE Scalars& d_scalars_at(const auto& a, i64 token, int head) {
  return a.d_scalars[head * count_tokens(a) + token];
}

// S . dS and cross(S, dS). `borders` is (spans, H, BORDERS) of these, for the start of each chunk, by warp.
struct Border {
  float cross[K_LANES], dot;
};
DEVICE Border* borders_at(const auto& a, i64 span, int head) {
  return a.borders + (span * H + head) * BORDERS;
}

// `ends` is (batch, H) of these, or null in a stateless call.
struct Ends {
  Border last;
  float d_last_theta[K_LANES], d_first_carry;
};
DEVICE Ends& ends_at(const auto& a, i64 row, int head) { return a.ends[row * H + head]; }

// `row_sums` is (batch * segments, SWEEP_WARPS, the parameters from MIMO_X to DT_BIAS); index this with a
// parameter's offset. `skip_sums` is (batch * segments, SWEEP_WARPS, SLICES, H).
constexpr int PARAMETERS = SKIP + H, SWEEP_WARPS = TENSOR ? 4 : 8;
DEVICE float* row_sums_at(const auto& a, i64 segment, int warp) {
  return a.row_sums + (segment * SWEEP_WARPS + warp) * (DT_BIAS - MIMO_X) - MIMO_X;
}

// `bias_sums` and `norm_sums` have a row for each run of NORM_TOKENS tokens.
