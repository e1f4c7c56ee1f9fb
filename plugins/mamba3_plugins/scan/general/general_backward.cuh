// What the general route's two backward kernels share. Each holds its matrix twice, once transposed, so that
// products from either side stay within eight lanes.
#pragma once
#include "scan/gradients/output_gate.cuh"
#include "scan/general/general.cuh"

using Transposed = Matrix<N, P>;

// `saved` is dy, (tokens, H, R, P_PADDED); `saved_theta` is (tiles, H, K_LANES), for the start of each tile.
DEVICE float* dy_at(const auto& a, i64 token, int head) {
  return a.saved + (token * H + head) * R * P_PADDED;
}
DEVICE float* theta_at(const auto& a, const Row& row, int begin, int head) {
  return a.saved_theta +
         ((first_span(row.first, block_index() / H, TILE) + begin / TILE) * H + head) * K_LANES;
}

// One warp writes a token's dq, or its dk, and their share of d_theta. Returns q . dq, or k . dk.
DEVICE float emit(const auto& a, i64 token, int head, bool is_q, const float (&value)[R][N_PADDED],
                  const float (&gradient)[R][N_PADDED], const float* theta) {
  float dot = 0;
  for (int r = 0; r < R; ++r)
    for (int n = lane_index(); n < N; n += 32) {
      dot = fmaf(value[r][n], gradient[r][n], dot);
      d_qk_at(a, token, head, is_q, r)[n] = narrow(rotated_back(gradient[r], theta, n));
    }
  for (int j = lane_index(); j < K; j += 32) {
    const int u = pair_index(j, 0), w = pair_index(j, 1);
    float sum = is_q ? 0 : d_theta_at(a, token, head)[j];
    for (int r = 0; r < R; ++r) sum += cross(value[r][u], value[r][w], gradient[r][u], gradient[r][w]);
    d_theta_at(a, token, head)[j] = sum;
  }
  return lane_sum(dot);
}
