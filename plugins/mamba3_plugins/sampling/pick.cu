// Chooses a token from each row of weights. One block a row.
//
// Top-k and top-p each find their least weight by radix selection: the row's histogram gives its leading
// bits, and up to two passes over the row give the others. A pass skips the runs that are too
// light to count.
#include "sampling/pick.cuh"

struct Args : PickArgs {
  int* tokens;  // (rows); -1 where a logit is not finite
};

constexpr int FINE_BINS = 1024;

// A bin's lowest level, and the tallies of the weights above that bin and within it.
struct Cut {
  int level;
  Tally above, within;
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
      found = {cut.level + ((highest - i) << shift), above, own[i]};
    above = with;
  }
  sync_block();
  cut = found;
}

// Each warp has one range of a row's tokens.
constexpr int WARP_RUNS = CEIL_DIV(RUNS, WARPS), RANGE = WARP_RUNS * RUN;

struct Weights {
  const float *of_token, *of_run;

  DEVICE float operator[](int token) const { return token < VOCAB ? of_token[token] : 0; }

  // Calls visit(weight) for this thread's share of the runs that reach `level`, two runs at a time.
  DEVICE void each(int level, auto visit) const {
    for (int first = 0; first < WARP_RUNS; first += 32) {
      const int base = warp_index() * WARP_RUNS + first, own = base + lane_index();
      u32 runs = ballot(first + lane_index() < WARP_RUNS && own < RUNS && level_of(of_run[own]) >= level);
      while (runs) {
        float weights[2][RUN / 32];
        EACH (r, 2) {
          const int token = runs ? (base + lowest_bit(runs)) * RUN + lane_index() : VOCAB;
          EACH (i, RUN / 32) weights[r][i] = (*this)[token + 32 * i];
          runs &= runs - 1;
        }
        EACH (r, 2)
          EACH (i, RUN / 32) visit(weights[r][i]);
      }
    }
  }
};

// The fewest heaviest weights, and those tied with the last, whose mass or else count reaches what is wanted.
template <bool MASS>
DEVICE Cut select(const Weights& weights, const Tally* histogram, auto wanted) {
  Tally* bins = shared<Shared>().bins;
  Cut cut = {};
  i64 least;
  narrow_cut<MASS, BINS>(cut, histogram, BIN_SHIFT, [&](i64 mass) { return least = wanted(mass); });
  for (int width = BIN_SHIFT; width > 0;) {
    if (cut.within.count <= 1 || (!MASS && cut.above.count + cut.within.count <= least))
      break;  // all are kept
    const int shift = width > 10 ? width - 10 : 0;
    for (int bin = thread_index(); bin < FINE_BINS; bin += THREADS) bins[bin] = {};
    sync_block();
    weights.each(cut.level, [&](float weight) {
      if (const u32 offset = level_of(weight) - cut.level; offset >> width == 0)
        count(bins[offset >> shift], weight);
    });
    sync_block();
    narrow_cut<MASS, FINE_BINS>(cut, bins, shift, [&](i64) { return least; });
    width = shift;
  }
  return cut;
}

// A level from which top-k and then top-p keep every weight.
DEVICE int least_kept(const Weights& weights, const Tally* histogram, const Draw& draw) {
  const i64 k = draw.has_top_k() ? i64(draw.top_k) : 0;
  Cut kth = {};
  if (k) kth = select<false>(weights, histogram, [&](i64) { return k; });
  if (draw.top_p >= 1) return kth.level;
  const bool tied = kth.above.count + kth.within.count > k;
  const i64 top_k =
      kth.above.mass + (tied ? (k - kth.above.count) * i64(as_float(ONE + kth.level)) : kth.within.mass);
  const auto share = [&](i64 all) { return i64(ceil(draw.top_p * double(k ? top_k : all))); };
  return select<true>(weights, histogram, share).level;
}

KERNEL(THREADS, 1) ENTRY(const Args a) {
  await_previous_launch();
  const i64 row = block_index();
  const Weights weights = {a.logits + row * WIDTH, a.run_maxima + row * RUNS};
  const Draw draw = a.draws ? a.draws[row] : Draw{};
  if (const int best = token_of(best_key(a, row)); best < 0 || draw.temperature == 0) {
    if (thread_index() == 0) a.tokens[row] = best;
    return;
  }
  const int least = draw.filters() ? least_kept(weights, a.histograms + row * BINS, draw) : 0;
  const auto mass_of = [&](float weight) { return level_of(weight) >= least ? i64(weight) : 0; };

  // Each warp sums its range. Then the whole block shares out the range that holds the drawn mass.
  i64 mass = 0, total;
  weights.each(least, [&](float weight) { mass += mass_of(weight); });
  const i64 before = sum_before(mass, total, 0), warp_before = shuffle(before, 0);
  const i64 drawn = i64(draw.uniform * double(total)), target = drawn < total ? drawn : total - 1;
  auto& found = shared<Shared>().range;
  if (before <= target && target < before + mass) found = {warp_index() * RANGE, warp_before};
  sync_block();

  constexpr int OWN = CEIL_DIV(RANGE, THREADS);
  const int first = found.first + thread_index() * OWN;
  mass = 0;
  for (int i = 0; i < OWN; ++i) mass += mass_of(weights[first + i]);
  i64 left = target - found.mass_before - sum_before(mass, total, 1);
  if (left < 0 || left >= mass) return;
  int token = first - 1;
  while (left >= 0) left -= mass_of(weights[++token]);
  a.tokens[row] = token;
}
