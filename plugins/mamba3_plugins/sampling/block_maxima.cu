// The best logit in each piece of each row, so that a single row's are read by many blocks.
#include "sampling/pick.cuh"

struct Args : PickArgs {};

KERNEL(THREADS, 1) ENTRY(const Args a) {
  allow_next_launch();
  await_previous_launch();
  constexpr int OWN = PIECE / THREADS;
  const i64 row = block_index() / PIECES;
  const int first = block_index() % PIECES * PIECE + thread_index();
  float logits[OWN];
  EACH (i, OWN) logits[i] = first + i * THREADS < WIDTH ? a.logits[row * WIDTH + first + i * THREADS] : 0;
  if (a.draws && block_index() % PIECES == 0)
    for (int bin = thread_index(); bin < BINS; bin += THREADS) a.histograms[row * BINS + bin] = {};
  i64 best = 0;
  EACH (i, OWN) best = larger(best, key_of(logits[i], first + i * THREADS));
  auto& of_warp = shared<i64[WARPS]>();
  best = lane_max(best);
  if (lane_index() == 0) of_warp[warp_index()] = best;
  sync_block();
  EACH (w, WARPS) best = larger(best, of_warp[w]);
  if (thread_index() == 0) a.keys[block_index()] = best;
}
