// What matmul.cu and sum_splits.cu share: their arguments, and where a finished sum goes.
#pragma once
#include "cuda/common.cuh"

struct Args {
  const T* input;    // (tokens, COLUMNS)
  const u32* codes;  // all rows but the last `tail_rows`, which are in `weight`
  const T *scales, *weight;
  T* out;          // (tokens, rows)
  float* logits;   // in place of `out`, if it is set
  float* partial;  // (splits, tokens, rows), if the columns are split between blocks
  i64 rows, tail_rows, tokens, splits;
  i64 accumulate;  // whether to add to `out`
  i64 prefetches;  // whether the whole weight fits the L2 cache
};

// Stores RUN adjacent sums, from a multiple of RUN.
DEVICE void store_sums(const Args& a, i64 at, Floats<RUN> sums) {
  if (a.logits) {
    *reinterpret_cast<Floats<RUN>*>(a.logits + at) = sums;
    return;
  }
  auto& to = *reinterpret_cast<Vector<T, RUN>*>(a.out + at);
  Vector<T, RUN> rounded;
  if (a.accumulate) {
    rounded = to;
    EACH (e, RUN) sums[e] += widen(rounded[e]);
  }
  EACH (e, RUN) rounded[e] = narrow(sums[e]);
  to = rounded;
}
