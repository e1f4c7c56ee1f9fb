// What the sampling kernels share. They choose the token that the runtime's `sampling.pick` does.
//
// A token's weight is exp((logit - best logit) / temperature) * 2^35, and its mass is that weight's whole
// part. Masses are summed as integers, so the order of addition doesn't matter.
#pragma once
#include "cuda/common.cuh"

struct Draw {
  double temperature, top_k, top_p, uniform;

  DEVICE bool has_top_k() const { return top_k > 0 && top_k < VOCAB; }
  DEVICE bool filters() const { return temperature != 0 && (has_top_k() || top_p < 1); }
};

struct Tally {
  i64 count, mass;
};

struct PickArgs {
  float* logits;      // (rows, WIDTH); a row that is sampled from is left holding its weights
  const Draw* draws;  // (rows), or null for the likeliest tokens
  i64* keys;          // (rows, PIECES): the largest key in each piece of a row
  Tally* histograms;  // (rows, BINS), of the tokens that have any mass
  float* run_maxima;  // (rows, RUNS): the largest weight in each RUN tokens
};
constexpr int RUN = 256, RUNS = PIECES * PIECE / RUN;

// The bits of a weight order as the weight does. Its level counts them from those of 1, and is negative if it
// has no mass. A histogram's bin is the level's leading bits.
constexpr float BEST_WEIGHT = 34359738368.0f;
constexpr int ONE = 0x3f800000, BIN_SHIFT = 19;
static_assert(BINS == (35 << 23 >> BIN_SHIFT) + 1);
DEVICE int level_of(float weight) { return int(as_bits(weight)) - ONE; }

DEVICE void count(Tally& tally, float weight) {
  atomic_add(tally.count, 1), atomic_add(tally.mass, i64(weight));
}

// Keys order as their logits do, and then the lower token comes first.
constexpr i64 NOT_FINITE = 0x7fffffffffffffff;
DEVICE i64 key_of(float logit, int token) {
  const u32 bits = logit == 0 ? 0 : as_bits(logit), ordered = bits >> 31 ? ~bits : bits | 1u << 31;
  return (bits >> 23 & 0xff) == 0xff ? NOT_FINITE : token < VOCAB ? i64(ordered) << 31 | (VOCAB - token) : 0;
}
DEVICE int token_of(i64 key) { return key == NOT_FINITE ? -1 : VOCAB - int(key & 0x7fffffff); }
DEVICE float logit_of(i64 key) {
  const u32 ordered = key >> 31;
  return as_float(ordered >> 31 ? ordered & ~(1u << 31) : ~ordered);
}

DEVICE i64 larger(i64 x, i64 y) { return x > y ? x : y; }

DEVICE i64 shuffle(i64 x, int lane) {
  const u32 low = as_bits(shuffle(as_float(u32(x)), lane));
  return i64(as_bits(shuffle(as_float(u32(x >> 32)), lane))) << 32 | low;
}

DEVICE i64 lane_max(i64 x) {
#pragma unroll
  for (int mask = 16; mask; mask /= 2) x = larger(x, shuffle(x, lane_index() ^ mask));
  return x;
}

// The largest key of a row, in every lane of a warp.
DEVICE i64 best_key(const PickArgs& a, i64 row) {
  i64 best = 0;
  for (int i = lane_index(); i < PIECES; i += 32) best = larger(best, a.keys[row * PIECES + i]);
  return lane_max(best);
}
