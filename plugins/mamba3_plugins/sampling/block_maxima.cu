// The best logit in each piece of each row, so that a single row's are read by many blocks.
#include "sampling/pick.cuh"

KERNEL(THREADS, 1) ENTRY(const Args a) {
  allow_next_launch();
  await_previous_launch();
  constexpr int OWN = CEIL_DIV(WIDTH, PIECES * THREADS);
  const float* row = a.logits + i64(block_index() / PIECES) * WIDTH;
  const int first = block_index() % PIECES * OWN * THREADS + thread_index();
  float logits[OWN];
  EACH (i, OWN) logits[i] = first + i * THREADS < WIDTH ? row[first + i * THREADS] : 0;
  i64 best = 0;
  EACH (i, OWN) best = larger(best, key_of(logits[i], first + i * THREADS));
  best = reduce<true>(best);
  if (thread_index() == 0) a.keys[block_index()] = best;
}
