// What block_maxima.cu and pick.cu share.
#pragma once
#include "cuda/common.cuh"

struct Draw {
  double temperature, top_k, top_p, uniform;
};

struct Args {
  float* logits;      // (rows, WIDTH); a row that is sampled from is left holding its weights
  const Draw* draws;  // (rows), or null for the likeliest tokens
  i64* keys;          // (rows, PIECES): the largest key in each piece of a row
  int* tokens;        // (rows); -1 where a logit is not finite
};

// Keys order as their logits do, and then the lower token comes first.
constexpr i64 NOT_FINITE = 0x7fffffffffffffff;
DEVICE i64 key_of(float logit, int token) {
  const u32 bits = logit == 0 ? 0 : as_bits(logit), ordered = bits >> 31 ? ~bits : bits | 1u << 31;
  return (bits >> 23 & 0xff) == 0xff ? NOT_FINITE : token < VOCAB ? i64(ordered) << 31 | (VOCAB - token) : 0;
}

DEVICE i64 larger(i64 x, i64 y) { return x > y ? x : y; }

template <bool LARGEST>
DEVICE i64 reduce_lanes(i64 x) {
#pragma unroll
  for (int mask = 16; mask; mask /= 2) {
    const u32 low = as_bits(shuffle_xor(as_float(u32(x)), mask));
    const i64 other = i64(as_bits(shuffle_xor(as_float(u32(x >> 32)), mask))) << 32 | low;
    x = LARGEST ? larger(x, other) : x + other;
  }
  return x;
}

using Scratch = i64[THREADS];

// The sum or the largest over the block, in every thread, of numbers that are not negative.
template <bool LARGEST = false>
DEVICE i64 reduce(i64 x) {
  Scratch& s = shared<Scratch>();
  x = reduce_lanes<LARGEST>(x);
  if (WARPS == 1) return x;
  if (lane_index() == 0) s[warp_index()] = x;
  sync_block();
  x = lane_index() < WARPS ? s[lane_index()] : 0;
  sync_block();
  return reduce_lanes<LARGEST>(x);
}
