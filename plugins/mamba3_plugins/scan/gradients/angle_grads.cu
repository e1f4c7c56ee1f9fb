// Sums the heads' gradients of omega, and takes them back through the tanh: one token a warp.
#include "scan/gradients/backward.cuh"

struct Args : LayerArgs {
  T* d_proj;
  float* d_theta;
};

KERNEL(THREADS, 1) ENTRY(const Args a) {
  const i64 token = i64(block_index()) * WARPS + warp_index();
  if (is_padding(a, token)) return;
  for (int j = lane_index(); j < K; j += 32) {
    float sum = 0;
#pragma unroll 8
    for (int head = 0; head < H; head += SUMMED_HEADS) sum += d_theta_at(a, token, head * SLICES)[j];
    const float bounded = tanhf(widen(a.proj[token * WIDTH + AT_ANGLES + j]));
    a.d_proj[token * WIDTH + AT_ANGLES + j] = narrow(sum * PI * (1 - bounded * bounded));
  }
}
