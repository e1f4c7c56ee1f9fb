// What matmul.cu and sum_splits.cu share: their arguments, and how a finished sum is stored.
#pragma once
#include "cuda/common.cuh"

struct Args {
  const T* input;    // (tokens, COLUMNS)
  const u32* codes;  // all rows but the last `tail_rows`, which are in `weight`
  const T *scales, *weight;
  T* out;          // (tokens, rows)
  float* logits;   // in place of `out`, if it is set
  float* partial;  // (splits, tokens, rows - whole_rows)
  i64 rows, tail_rows, tokens;
  i64 whole_rows;  // the rows after these make up `split_bands`, whose columns `splits` blocks share
  i64 split_bands, splits;
  i64 accumulate;  // whether to add to `out`
};

template <int RUN>
DEVICE void add_run(Floats<RUN>& sums, const T* from) {
  const auto run = *reinterpret_cast<const Vector<T, RUN>*>(from);
  EACH (e, RUN) sums[e] += widen(run[e]);
}

template <int RUN>
DEVICE void store_run(float* to, Floats<RUN> sums) {
  *reinterpret_cast<Floats<RUN>*>(to) = sums;
}

template <int RUN>
DEVICE void store_run(T* to, Floats<RUN> sums) {
  if constexpr (RUN == 1)
    *to = narrow(sums[0]);
  else {
    Words<RUN / 2> rounded;
    EACH (e, RUN / 2) rounded[e] = pack(sums[2 * e], sums[2 * e + 1]);
    *reinterpret_cast<Words<RUN / 2>*>(to) = rounded;
  }
}
