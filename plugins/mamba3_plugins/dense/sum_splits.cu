// Adds the partial sums of matmul.cu, always in the same order. A thread takes RUN adjacent outputs.
#include "dense/matmul.cuh"

constexpr int RUN = ALIGNED ? 4 : 1;

KERNEL(THREADS, 1) ENTRY(const Args a) {
  allow_next_launch();
  const u32 rows = a.rows - a.whole_rows, size = a.tokens * rows;
  const u32 at = (block_index() * THREADS + thread_index()) * RUN;
  const i64 to = at + (at / rows + 1) * a.whole_rows;
  await_previous_launch();
  if (at >= size) return;
  Floats<RUN> parts[MAX_SPLITS] = {}, sums = {};
  EACH (split, MAX_SPLITS)
    if (split < a.splits) parts[split] = *reinterpret_cast<const Floats<RUN>*>(a.partial + split * size + at);
  EACH (split, MAX_SPLITS)
    EACH (e, RUN) sums[e] += parts[split][e];
  if (a.logits) return store_run(a.logits + to, sums);
  if (a.accumulate) add_run(sums, a.out + to);
  store_run(a.out + to, sums);
}
