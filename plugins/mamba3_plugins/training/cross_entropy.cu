// Each row's loss, and gain times its gradient in place of its logits. One block a row.
#include "cuda/common.cuh"

struct Args {
  T* logits;          // (rows, COLUMNS)
  const i64* labels;  // negative where a row has none: its loss and gradient are then zero;
                      // they are NaN for a label past COLUMNS
  float* losses;
  double gain;  // 0 leaves the logits alone
};

constexpr int RUN = COLUMNS * sizeof(T) % 16 ? 1 : 16 / sizeof(T), RUNS = COLUMNS / RUN;
using Run = Vector<T, RUN>;

DEVICE float exponential(float x) { return DTYPE == F32 ? expf(x) : fast_exp2(1.44269504f * x); }

// A sum of exponentials, as sum * exp(top).
struct Total {
  float top, sum;
};

DEVICE Total merge(Total x, Total y) {
  const float top = fmaxf(x.top, y.top);
  return {top, x.sum * expf(x.top - top) + y.sum * expf(y.top - top)};
}

KERNEL(THREADS, 2) ENTRY(const Args a) {
  T* logits = a.logits + i64(block_index()) * COLUMNS;
  Run* runs = reinterpret_cast<Run*>(logits);
  const i64 label = a.labels[block_index()];
  if (label < 0) {
    if (thread_index() == 0) a.losses[block_index()] = 0;
    for (int i = thread_index(); a.gain != 0 && i < RUNS; i += THREADS) runs[i] = Run{};
    return;
  }
  const float chosen = label < COLUMNS ? widen(logits[label]) : as_float(0x7fc00000);

  Total total = {-3e38f, 0};
#pragma unroll 4
  for (int i = thread_index(); i < RUNS; i += THREADS) {
    const Run run = runs[i];
    float top = total.top;
    EACH (e, RUN) top = fmaxf(top, widen(run[e]));
    total = {top, total.sum * expf(total.top - top)};
    EACH (e, RUN) total.sum += exponential(widen(run[e]) - top);
  }
#pragma unroll
  for (int mask = 16; mask; mask /= 2)
    total = merge(total, {shuffle_xor(total.top, mask), shuffle_xor(total.sum, mask)});
  auto& warps = shared<Total[WARPS]>();
  if (lane_index() == 0) warps[warp_index()] = total;
  sync_block();
  total = warps[0];
  for (int warp = 1; warp < WARPS; ++warp) total = merge(total, warps[warp]);

  if (thread_index() == 0) a.losses[block_index()] = total.top - chosen + logf(total.sum);
  const float gain = a.gain, weight = label < COLUMNS ? gain / total.sum : chosen;
  for (int i = thread_index(); gain != 0 && i < RUNS; i += THREADS) {
    Run run = runs[i];
    EACH (e, RUN)
      run[e] = narrow(weight * exponential(widen(run[e]) - total.top) - (i * RUN + e == label ? gain : 0));
    runs[i] = run;
  }
}
