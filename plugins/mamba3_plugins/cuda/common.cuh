// The element type T, and small helpers for every kernel.
#pragma once
#include <cuda/intrinsics.cuh>

// An unrolled loop over 0 to count - 1, so that arrays which it indexes can live in registers.
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

#if DTYPE == F32
using T = float;
DEVICE float widen(T x) { return x; }
DEVICE T narrow(float x) { return x; }
#elif DTYPE == F16
using T = u16;
DEVICE float widen(T x) { return f16_to_float(x); }
DEVICE T narrow(float x) { return float_to_f16(x); }
#else
using T = u16;
DEVICE float widen(T x) { return as_float(u32(x) << 16); }
DEVICE T narrow(float x) { return float_to_bf16(x); }
#endif

// The two 16-bit elements of a word. In a float32 kernel they are bf16.
DEVICE float low(u32 word) { return DTYPE == F16 ? f16_to_float(u16(word)) : as_float(word << 16); }
DEVICE float high(u32 word) { return DTYPE == F16 ? f16_to_float(word >> 16) : as_float(word & 0xffff0000); }

#define CEIL_DIV(x, y) (((x) + (y) - 1) / (y))

constexpr int WARPS = THREADS / 32;

DEVICE int lane_index() { return thread_index() & 31; }
DEVICE int warp_index() { return thread_index() >> 5; }
DEVICE int smaller(int x, int y) { return x < y ? x : y; }
// Unlike fmaxf, this lets a NaN through.
DEVICE float at_least(float x, float floor) { return x < floor ? floor : x; }
DEVICE float sigmoid(float x) { return fast_divide(1.0f, 1.0f + expf(-x)); }
DEVICE float softplus(float x) { return x > 20.0f ? x : log1pf(expf(x)); }
DEVICE float silu(float x) { return x * sigmoid(x); }

// The sum over each aligned run of LANES lanes, in all of them.
template <int LANES = 32>
DEVICE float lane_sum(float x) {
#pragma unroll
  for (int mask = LANES / 2; mask; mask /= 2) x += shuffle_xor(x, mask);
  return x;
}

// The sum over all lanes that are a multiple of STRIDE apart, in all of them.
template <int STRIDE>
DEVICE float strided_sum(float x) {
#pragma unroll
  for (int mask = STRIDE; mask < 32; mask *= 2) x += shuffle_xor(x, mask);
  return x;
}

// Among COUNT lanes that are STRIDE apart, the i-th gets the sum of their x[i]. It takes COUNT - 1 shuffles.
template <int COUNT, int STRIDE>
DEVICE float scatter_sum(const float* x) {
  if constexpr (COUNT == 1) {
    return x[0];
  } else {
    constexpr int HALF_COUNT = COUNT / 2;
    const bool upper = lane_index() & HALF_COUNT * STRIDE;
    float kept[HALF_COUNT];
    EACH (i, HALF_COUNT) {
      const float first = x[i], second = x[HALF_COUNT + i];
      kept[i] = (upper ? second : first) + shuffle_xor(upper ? first : second, HALF_COUNT * STRIDE);
    }
    return scatter_sum<HALF_COUNT, STRIDE>(kept);
  }
}

// The sum over the block, in every thread. Each call needs scratch of its own.
DEVICE float block_sum(float x, float (&scratch)[WARPS]) {
  x = lane_sum(x);
  if (lane_index() == 0) scratch[warp_index()] = x;
  sync_block();
  x = 0;
  EACH (w, WARPS) x += scratch[w];
  return x;
}
