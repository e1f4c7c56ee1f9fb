// The norm of spans of a float32 buffer, in an order that depends on nothing but the spans.
//
// Element i of each span goes to lane i % (BLOCKS * BLOCK_LANES), which adds its squares in float64. A
// float's square is exact in float64, so fusing the multiplication into the addition changes nothing. Lanes
// are then folded in halves: first within each block, then across blocks.
#pragma once
#include "cuda/common.cuh"

struct Args {
  float* values;
  const i64* spans;  // (span_count, 2): first element and length
  i64 span_count;
  double* partials;  // one a launched block
  i64 partial_count;
  const float* scale;  // what the values were multiplied by, or null
  i64 unscale;         // whether the factor also undoes that
  double max_norm;
  double* norm;
  float* factor;    // what brings the values within max_norm
  float* overflow;  // 1 if any value is not finite, else 0
};

constexpr int BLOCK_LANES = 4 * THREADS;
static_assert(BLOCKS == BLOCK_LANES, "one fold serves both stages");

// Calls whole(four) on this thread's aligned runs of four elements, and single(lane, one) on its other ones.
template <class Whole, class Single>
DEVICE void visit(const Args& a, Whole whole, Single single) {
  constexpr i64 STRIDE = i64(BLOCKS) * BLOCK_LANES;
  for (i64 span = 0; span < a.span_count; ++span) {
    const i64 first = a.spans[2 * span], length = a.spans[2 * span + 1];
    const i64 aligned = first % 4 ? 0 : length / 4 * 4;
    float* values = a.values + first;
    i64 i = i64(block_index()) * BLOCK_LANES + 4 * thread_index();
#pragma unroll 4
    for (; i < aligned; i += STRIDE) whole(*reinterpret_cast<Floats<4>*>(values + i));
    for (; i < length; i += STRIDE) {
      EACH (e, 4) {
        if (i + e < length) single(e, values[i + e]);
      }
    }
  }
}

// The sum of the block's lanes, four a thread, in thread 0.
DEVICE double fold(const double (&own)[4]) {
  auto& lanes = shared<double[BLOCK_LANES]>();
  EACH (e, 4) lanes[4 * thread_index() + e] = own[e];
  for (int half = BLOCK_LANES / 2; half; half /= 2) {
    sync_block();
    for (int i = thread_index(); i < half; i += THREADS) lanes[i] += lanes[i + half];
  }
  return thread_index() ? 0 : lanes[0];
}
