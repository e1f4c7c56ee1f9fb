// Turns the logits of the rows that are sampled from into weights, and counts those for top-k and top-p. One
// block for each piece of a row.
#include "sampling/pick.cuh"

struct Args : PickArgs {};

KERNEL(THREADS, 1) ENTRY(const Args a) {
  allow_next_launch();
  await_previous_launch();
  constexpr int OWN = PIECE / THREADS;
  const i64 row = block_index() / PIECES;
  const Draw draw = a.draws[row];
  if (draw.temperature == 0) return;
  const int first = block_index() % PIECES * PIECE + warp_index() * 32 * OWN + lane_index();
  float *own = a.logits + row * WIDTH + first, weights[OWN];
  EACH (i, OWN) weights[i] = first + 32 * i < VOCAB ? own[32 * i] : 0;
  const i64 best = best_key(a, row);
  if (best == NOT_FINITE) return;
  EACH (i, OWN)
    if (first + 32 * i < VOCAB)
      own[32 * i] = weights[i] = expf((weights[i] - logit_of(best)) / float(draw.temperature)) * BEST_WEIGHT;
  EACH (run, 32 * OWN / RUN) {
    float most = 0;
    EACH (i, RUN / 32) most = fmaxf(most, weights[run * RUN / 32 + i]);
    EACH (bit, 5) most = fmaxf(most, shuffle_xor(most, 1 << bit));
    if (lane_index() == 0) a.run_maxima[row * RUNS + first / RUN + run] = most;
  }
  if (!draw.filters()) return;

  auto& bins = shared<Tally[BINS]>();
  for (int bin = thread_index(); bin < BINS; bin += THREADS) bins[bin] = {};
  sync_block();
  EACH (i, OWN)
    if (const int level = level_of(weights[i]); level >= 0) count(bins[level >> BIN_SHIFT], weights[i]);
  sync_block();
  for (int bin = thread_index(); bin < BINS; bin += THREADS)
    if (Tally& total = a.histograms[row * BINS + bin]; bins[bin].count)
      atomic_add(total.count, bins[bin].count), atomic_add(total.mass, bins[bin].mass);
}
