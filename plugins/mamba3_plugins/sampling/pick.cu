// Chooses a token from each row of weights. One block a row.
//
// Top-k and top-p each find their least weight by radix selection: the row's histogram gives its leading
// bits, and a pass over the row each of the other two groups of bits.
#include "sampling/pick.cuh"

struct Args : PickArgs {
  int* tokens;  // (rows); -1 where a logit is not finite
};

constexpr int FINE_BINS = 1024;

// A level, and the tally of the weights above it.
struct Cut {
  int level;
  Tally above;
};

struct Shared {
  Tally bins[FINE_BINS];
  i64 of_warp[2][WARPS];
  Cut found;
  struct {
    int first;
    i64 mass_before;
  } range;  // that holds the drawn mass
};

// The sum of x over the threads before this one; `total` is over all. Two calls may follow each barrier.
DEVICE i64 sum_before(i64 x, i64& total, int call) {
  const auto running = [](i64 sum) {
#pragma unroll
    for (int gap = 1; gap < 32; gap *= 2)
      if (const i64 before = shuffle(sum, lane_index() - gap); lane_index() >= gap) sum += before;
    return sum;
  };
  auto& of_warp = shared<Shared>().of_warp[call];
  const i64 in_warp = running(x);
  if (lane_index() == 31) of_warp[warp_index()] = in_warp;
  sync_block();
  const i64 warps = running(lane_index() < WARPS ? of_warp[lane_index()] : 0);
  total = shuffle(warps, 31);
  return shuffle(warps, warp_index()) - of_warp[warp_index()] + in_warp - x;
}

// Narrows `cut` to the highest bin, of 2^shift levels, at which the mass or else the count from above reaches
// wanted(the mass of all the bins); or to the lowest bin.
template <bool MASS, int COUNT>
DEVICE void narrow_cut(Cut& cut, const Tally* bins, int shift, auto wanted) {
  constexpr int OWN = CEIL_DIV(COUNT, THREADS);
  const int highest = COUNT - 1 - thread_index() * OWN;
  Tally own[OWN], sum = {}, total;
  EACH (i, OWN) {
    own[i] = highest - i >= 0 ? bins[highest - i] : Tally{};
    sum.count += own[i].count, sum.mass += own[i].mass;
  }
  Tally above = cut.above;
  above.count += sum_before(sum.count, total.count, 0), above.mass += sum_before(sum.mass, total.mass, 1);
  const i64 least = wanted(total.mass);
  Cut& found = shared<Shared>().found;
  EACH (i, OWN) {
    const Tally with = {above.count + own[i].count, above.mass + own[i].mass};
    const bool short_before = (MASS ? above.mass : above.count) < least,
               reached = (MASS ? with.mass : with.count) >= least;
    if (highest - i >= 0 && short_before && (reached || highest - i == 0))
      found = {cut.level + ((highest - i) << shift), above};
    above = with;
  }
  sync_block();
  cut = found;
}

// The highest level at which the mass or else the count reaches what is wanted, or 0.
template <bool MASS>
DEVICE Cut select(const float* weights, const Tally* histogram, auto wanted) {
  Tally* bins = shared<Shared>().bins;
  Cut cut = {};
  i64 least;
  narrow_cut<MASS, BINS>(cut, histogram, BIN_SHIFT, [&](i64 mass) { return least = wanted(mass); });
  for (int width = BIN_SHIFT; width > 0;) {
    const int shift = width > 10 ? width - 10 : 0;
    for (int bin = thread_index(); bin < FINE_BINS; bin += THREADS) bins[bin] = {};
    sync_block();
    constexpr int BATCH = 16;
    for (int first = thread_index(); first < VOCAB; first += BATCH * THREADS) {
      float own[BATCH];
      EACH (i, BATCH) own[i] = first + i * THREADS < VOCAB ? weights[first + i * THREADS] : 0;
      EACH (i, BATCH)
        if (const u32 offset = level_of(own[i]) - cut.level; offset >> width == 0)
          count(bins[offset >> shift], own[i]);
    }
    sync_block();
    narrow_cut<MASS, FINE_BINS>(cut, bins, shift, [&](i64) { return least; });
    width = shift;
  }
  return cut;
}

// The level of the least weight that top-k and then top-p keep.
DEVICE int least_kept(const float* weights, const Tally* histogram, const Draw& draw) {
  const i64 k = draw.has_top_k() ? i64(draw.top_k) : 0;
  Cut kth = {};
  if (k) kth = select<false>(weights, histogram, [&](i64) { return k; });
  if (draw.top_p >= 1) return kth.level;
  return select<true>(weights, histogram,
                      [&](i64 all) {
                        const i64 top_k =
                            kth.above.mass + (k - kth.above.count) * i64(as_float(ONE + kth.level));
                        return i64(ceil(draw.top_p * double(k && top_k < all ? top_k : all)));
                      })
      .level;
}

KERNEL(THREADS, 1) ENTRY(const Args a) {
  await_previous_launch();
  const i64 row = block_index();
  const float* weights = a.logits + row * WIDTH;
  const Draw draw = a.draws ? a.draws[row] : Draw{};
  if (const int best = token_of(best_key(a, row)); best < 0 || draw.temperature == 0) {
    if (thread_index() == 0) a.tokens[row] = best;
    return;
  }
  const int least = draw.filters() ? least_kept(weights, a.histograms + row * BINS, draw) : 0;
  const auto mass_of = [&](int token) {
    const float weight = token < VOCAB ? weights[token] : 0;
    return level_of(weight) >= least ? i64(weight) : 0;
  };

  // Each warp sums one range of tokens. Then each thread sums a run of the range that holds the drawn mass.
  constexpr int RUN = CEIL_DIV(VOCAB, WARPS * THREADS), RANGE = RUN * THREADS;
  i64 mass = 0, total;
#pragma unroll 16
  for (int i = lane_index(); i < RANGE; i += 32) mass += mass_of(warp_index() * RANGE + i);
  const i64 before = sum_before(mass, total, 0), warp_before = shuffle(before, 0);
  const i64 drawn = i64(draw.uniform * double(total)), target = drawn < total ? drawn : total - 1;
  auto& found = shared<Shared>().range;
  if (before <= target && target < before + mass) found = {warp_index() * RANGE, warp_before};
  sync_block();

  const int first = found.first + thread_index() * RUN;
  mass = 0;
  EACH (i, RUN) mass += mass_of(first + i);
  i64 left = target - found.mass_before - sum_before(mass, total, 1);
  if (left < 0 || left >= mass) return;
  int token = first - 1;
  while (left >= 0) left -= mass_of(++token);
  a.tokens[row] = token;
}
