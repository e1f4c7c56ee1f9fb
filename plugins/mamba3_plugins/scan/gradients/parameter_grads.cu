// d_params from the partial sums of the other backward kernels: 32 parameters a block, a share of the partial
// sums a warp, always in the same order.
#include "scan/gradients/backward.cuh"

struct Args : LayerArgs {
  float *d_params, *bias_sums, *norm_sums, *span_sums, *row_sums, *skip_sums;
  i64 segments;
  i64 adds;  // to d_params, for every slice of a batch but the first
};

struct Partials {
  const float* first;
  i64 count, stride;
};

DEVICE Partials partials_of(const Args& a, int parameter) {
  const i64 blocks = CEIL_DIV(count_tokens(a), NORM_TOKENS);
  if (parameter >= PARAMETERS) return {};
  if (parameter < B_NORM) return {a.bias_sums + parameter, blocks, B_NORM};
  if (parameter < MIMO_X) return {a.norm_sums + parameter - B_NORM, blocks * G * R, 2 * N};
  if (parameter >= DT_BIAS && parameter < SKIP) return {a.span_sums + parameter - DT_BIAS, count_spans(a), H};
  const i64 warps = a.batch * a.segments * SWEEP_WARPS;
  if (parameter >= SKIP) return {a.skip_sums + parameter - SKIP, warps * SLICES, H};
  return {row_sums_at(a, 0, 0) + parameter, warps, DT_BIAS - MIMO_X};
}

KERNEL(THREADS, 1) ENTRY(const Args a) {
  auto& sums = shared<float[WARPS][32]>();
  const int parameter = block_index() * 32 + lane_index();
  const Partials partials = partials_of(a, parameter);
  float sum = 0;
#pragma unroll 8
  for (i64 i = warp_index(); i < partials.count; i += WARPS) sum += partials.first[i * partials.stride];
  sums[warp_index()][lane_index()] = sum;
  sync_block();
  if (warp_index() > 0 || parameter >= PARAMETERS) return;
  for (int w = 1; w < WARPS; ++w) sum += sums[w][lane_index()];
  a.d_params[parameter] = a.adds ? a.d_params[parameter] + sum : sum;
}
