// Adds the partial sums of matmul.cu, always in the same order. A thread takes RUN adjacent outputs.
#include "dense/matmul.cuh"

KERNEL(THREADS, 1) ENTRY(const Args a) {
  allow_next_launch();
  await_previous_launch();
  const i64 at = (i64(block_index()) * THREADS + thread_index()) * RUN, size = a.tokens * a.rows;
  if (at >= size) return;
  Floats<RUN> parts[MAX_SPLITS] = {}, sums = {};
  EACH (split, MAX_SPLITS)
    if (split < a.splits) parts[split] = *reinterpret_cast<const Floats<RUN>*>(a.partial + split * size + at);
  EACH (split, MAX_SPLITS)
    EACH (e, RUN) sums[e] += parts[split][e];
  store_sums(a, at, sums);
}
