// Applies bias, penalties, a schema's mask and min-p to some rows of logits, in place, as the runtime's
// `Adjustment.apply` does. One block for each such row. NaN and infinity are left for pick.cu to report.
#include "cuda/common.cuh"

constexpr float BARRED = -3.402823466e38f, LARGEST = 1e38f;

struct alignas(16) Entry {
  int token;
  float bias, repetition, penalty;
};

struct Row {
  Entry* table;  // (entries), each for another token; it stays on the device from step to step
  int row, entries;
  int first_change, changes;
  int mask;         // its index in `masks`, or -1
  float least_gap;  // the lowest logit that is kept, minus the highest; -infinity keeps all
};

struct Args {
  float* logits;         // (all rows, WIDTH)
  const Row* rows;       // (blocks)
  const Entry* changes;  // entries to write into the tables first
  const int* places;     // where each goes in its table
  const u32* masks;      // (masks, MASK_WORDS): a set bit allows its token
};
constexpr int MASK_WORDS = CEIL_DIV(VOCAB, 32), BATCH = 8;

DEVICE bool is_finite(float x) { return (as_bits(x) >> 23 & 0xff) != 0xff; }

DEVICE float adjusted(float logit, const Entry& entry) {
  float x = logit + entry.bias;
  // A plain product could be fused with the subtraction, and then round otherwise than on the host.
  x = (x > 0 ? x / entry.repetition : fmaf(x, entry.repetition, 0.0f)) - entry.penalty;
  return fminf(fmaxf(x, -LARGEST), LARGEST);
}

// Bars this thread's share of the tokens for which is_barred(token, logit), and returns its largest logit
// left.
DEVICE float bar(float* logits, auto is_barred) {
  float best = BARRED;
  for (int first = thread_index(); first < VOCAB; first += BATCH * THREADS) {
    bool barred[BATCH];
    EACH (i, BATCH) {  // all loads come before any store, so that they overlap
      const int token = first + i * THREADS, within = smaller(token, VOCAB - 1);
      const float x = token < VOCAB ? logits[token] : BARRED;
      barred[i] = is_barred(within, x) & (token < VOCAB) & is_finite(x);
      best = fmaxf(best, barred[i] ? BARRED : x);
    }
    EACH (i, BATCH)
      if (barred[i]) logits[first + i * THREADS] = BARRED;
  }
  return best;
}

KERNEL(THREADS, 1) ENTRY(const Args a) {
  const Row row = a.rows[block_index()];
  float* logits = a.logits + i64(row.row) * WIDTH;
  for (int i = row.first_change + thread_index(); i < row.first_change + row.changes; i += THREADS)
    row.table[a.places[i]] = a.changes[i];
  sync_block();
  for (int i = thread_index(); i < row.entries; i += THREADS) {
    const Entry entry = row.table[i];
    if (const float x = logits[entry.token]; is_finite(x)) logits[entry.token] = adjusted(x, entry);
  }
  const bool has_min_p = is_finite(row.least_gap);
  if (row.mask < 0 && !has_min_p) return;
  sync_block();

  const u32* mask = a.masks + i64(row.mask) * MASK_WORDS;
  float best = row.mask < 0
                   ? bar(
                         logits, [](int, float) { return false; })
                   : bar(logits, [&](int token, float) { return !(mask[token / 32] >> token % 32 & 1); });
  if (!has_min_p) return;

  auto& of_warp = shared<float[WARPS]>();
  EACH (bit, 5) best = fmaxf(best, shuffle_xor(best, 1 << bit));
  if (lane_index() == 0) of_warp[warp_index()] = best;
  sync_block();
  EACH (w, WARPS) best = fmaxf(best, of_warp[w]);
  bar(logits, [&](int, float x) { return x - best < row.least_gap; });
}
