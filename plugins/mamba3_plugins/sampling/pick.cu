// Chooses a token from each row of logits, as the runtime's `sampling.pick` does. One block a row.
// Weights are summed as integers, so the order of addition doesn't matter.
#include "sampling/pick.cuh"

constexpr float WEIGHT_SCALE = 34359738368.0f;  // 2^35

// Among the weights whose bits are at least `least`: their sum if MASS, else their number.
template <bool MASS>
DEVICE i64 measure(const float* weights, u32 least) {
  i64 sum = 0;
#pragma unroll 8
  for (int i = thread_index(); i < VOCAB; i += THREADS)
    if (const float w = weights[i]; as_bits(w) >= least) sum += MASS ? i64(w) : 1;
  return reduce(sum);
}

// The bits of the largest weight, from `low` up, at which the measure reaches `wanted`. They order as it
// does.
template <bool MASS>
DEVICE u32 threshold(const float* weights, u32 low, i64 wanted) {
  for (u32 high = as_bits(WEIGHT_SCALE); low < high;) {
    const u32 middle = high - (high - low) / 2;
    if (measure<MASS>(weights, middle) >= wanted)
      low = middle;
    else
      high = middle - 1;
  }
  return low;
}

// The bits of the least weight that top-k and then top-p keep.
DEVICE u32 least_kept(const float* weights, const Draw& draw) {
  const i64 k = draw.top_k > 0 && draw.top_k < VOCAB ? i64(draw.top_k) : VOCAB;
  const u32 kth = k < VOCAB ? threshold<false>(weights, 0, k) : 0;
  if (draw.top_p >= 1) return kth;
  const i64 above = measure<true>(weights, kth + 1), tied = k - measure<false>(weights, kth + 1);
  return threshold<true>(weights, kth, i64(ceil(draw.top_p * double(above + tied * i64(as_float(kth))))));
}

// The first of the likeliest tokens, or -1.
DEVICE int likeliest(const i64* keys) {
  i64 best = 0;
  for (int i = thread_index(); i < PIECES; i += THREADS) best = larger(best, keys[i]);
  best = reduce<true>(best);
  return best == NOT_FINITE ? -1 : VOCAB - int(best & 0x7fffffff);
}

KERNEL(THREADS, 1) ENTRY(const Args a) {
  await_previous_launch();
  const int own = thread_index();
  float* row = a.logits + i64(block_index()) * WIDTH;
  const Draw draw = a.draws ? a.draws[block_index()] : Draw{};
  const int first = likeliest(a.keys + i64(block_index()) * PIECES);
  if (first < 0 || draw.temperature == 0) {
    if (own == 0) a.tokens[block_index()] = first;
    return;
  }
  const float top = row[first], temperature = float(draw.temperature);
  sync_block();
#pragma unroll 8
  for (int i = own; i < VOCAB; i += THREADS) row[i] = expf((row[i] - top) / temperature) * WEIGHT_SCALE;
  sync_block();
  const u32 least = least_kept(row, draw);

  // Each thread sums one run of tokens, and the one whose run holds the drawn mass walks it.
  constexpr int RUN = CEIL_DIV(VOCAB, THREADS);
  const int begin = own * RUN, end = smaller(begin + RUN, VOCAB);
  i64 mass = 0, before = 0, total = 0;
  for (int i = begin; i < end; ++i) mass += as_bits(row[i]) >= least ? i64(row[i]) : 0;
  Scratch& masses = shared<Scratch>();
  masses[own] = mass;
  sync_block();
  for (int t = 0; t < THREADS; ++t) {
    if (t == own) before = total;
    total += masses[t];
  }
  const i64 drawn = i64(draw.uniform * double(total));
  i64 left = (drawn < total ? drawn : total - 1) - before;
  if (left < 0 || left >= mass) return;
  int token = begin - 1;
  while (left >= 0)
    if (const float w = row[++token]; as_bits(w) >= least) left -= i64(w);
  a.tokens[block_index()] = token;
}
