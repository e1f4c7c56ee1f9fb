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
// cross(q, dq) + cross(k, dk)  to that of every turn. Summed over a long row, 16-bit rounding would swamp
// these, so the tensor-core route restarts the sums at each chunk's border, from S and dS there.
#pragma once
#include "scan/layer.cuh"

constexpr int K_LANES = K ? CEIL_DIV(K, 32) * 32 : 32, N_LANES = CEIL_DIV(N, 32) * 32;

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

// The tensor-core route trades pairs 4 a + b and 4 b + a in each 16, so that a thread stores four together.
DEVICE int traded(int pair) { return (pair & ~15) | (pair & 3) << 2 | (pair >> 2 & 3); }

// `d_qk` is (tokens, R, H, 2, N_LANES): dk and then dq, turned back.
constexpr int D_QK_ROW = H * 2 * N_LANES;
DEVICE T* d_qk_at(const auto& a, i64 token, int head, int is_q, int r) {
  return a.d_qk + (token * R + r) * D_QK_ROW + (head * 2 + is_q) * N_LANES;
}

// Which element of the state dimension a place in `d_qk` holds.
DEVICE int column_at(int place) { return TENSOR ? pair_index(traded(place / 2), place % 2) : place; }

// Element n of `vector`, turned back by the angles `theta`.
DEVICE float turned_back(const float* vector, const float* theta, int n) {
  const int half = MIMO ? n >= N / 2 : n % 2, j = MIMO ? n - half * (N / 2) : n / 2;
  if (j >= K) return vector[n];
  float u = vector[pair_index(j, 0)], w = vector[pair_index(j, 1)], sin, cos;
  small_sincos(theta[j], sin, cos);
  turn(u, w, -sin, cos);
  return half ? w : u;
}

// `d_theta` is (tokens, H, K_LANES).
DEVICE float* d_theta_at(const auto& a, i64 token, int head) {
  return a.d_theta + (token * H + head) * K_LANES;
}
DEVICE int d_theta_place(int j) { return TENSOR && R == 1 ? traded(j) : j; }

// `d_scalars` is (H, tokens) of these.
struct alignas(16) Scalars {
  float decay, gamma, next_carry;
};
DEVICE Scalars& d_scalars_at(const auto& a, i64 token, int head) {
  return a.d_scalars[head * count_tokens(a) + token];
}

// S . dS and cross(S, dS). `borders` is (spans, H, 4) of these, for the start of each chunk, by warp.
struct Border {
  float cross[K_LANES], dot;
};
DEVICE Border* borders_at(const auto& a, i64 span, int head) { return a.borders + (span * H + head) * 4; }

// `ends` is (batch, H) of these.
struct Ends {
  Border last;
  float d_last_theta[K_LANES], d_first_carry;
};
DEVICE Ends& ends_at(const auto& a, i64 row, int head) { return a.ends[row * H + head]; }

// `row_sums` is (batch, SWEEP_WARPS, the parameters from MIMO_X on); index this with a parameter's offset.
constexpr int PARAMETERS = SKIP + H, SWEEP_WARPS = TENSOR ? 4 : 8;
DEVICE float* row_sums_at(const auto& a, i64 row, int warp) {
  return a.row_sums + (row * SWEEP_WARPS + warp) * (PARAMETERS - MIMO_X) - MIMO_X;
}

// `bias_sums` and `norm_sums` have a row for each run of NORM_TOKENS tokens.
