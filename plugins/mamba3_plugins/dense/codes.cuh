// Reading quantised weights. A weight is (code - ZERO) * scale, rounded once to T.
//
// A row holds BLOCKS whole blocks of BLOCK codes, low bits first, and has one scale for each. A code becomes
// a float by being put into the mantissa of a power of two, since converting an integer is far slower.
#pragma once
#include "cuda/common.cuh"

constexpr int ZERO = 1 << (BITS - 1), WORD_CODES = 32 / BITS, PIECE_CODES = 4 * WORD_CODES;
constexpr int BLOCKS = CEIL_DIV(COLUMNS, BLOCK), ROW_WORDS = BLOCKS * BLOCK / WORD_CODES;
static_assert(BLOCK % PIECE_CODES == 0, "sixteen bytes of codes share one scale");

// Code e of a word, less ZERO.
DEVICE float level(u32 word, int e) {
  const int shift = e * BITS % 16;
  const u32 power = (127 + 23 - shift) << 23;  // bit `shift` of its mantissa is worth one
  return as_float(mask_and_flip(word >> e * BITS / 16 * 16, (2 * ZERO - 1) << shift, power)) -
         (as_float(power) + ZERO);
}

#if DTYPE != F32 && HAS_MMA
// weight_pair() gives the weights over GAIN, so that bf16's range holds its factors for scales below 2^27.
constexpr int GAIN_POWER = DTYPE == BF16 ? 32 : 0;
constexpr float GAIN = 1ll << GAIN_POWER;

// Weights e and e + WORD_CODES / 2 of a word, which lie sixteen bits apart. `scale` is in both halves.
DEVICE u32 weight_pair(u32 word, int e, u32 scale) {
  constexpr u32 BOTH = 0x10001, SIGN = 0x8000, MASK = (2 * ZERO - 1) * BOTH;
  if (DTYPE == F16) {
    constexpr u32 POWER = 0x6400;  // 1024, whose last bit is worth one
    const u32 raised = mask_and_flip(word >> e * BITS, MASK, POWER * BOTH);
    return multiply_packed(add_packed(raised, (SIGN | POWER | ZERO) * BOTH), scale);
  }
  // The low byte of a bf16 counts in steps of 2^-133, so a code in it is a number already.
  const int byte = e * BITS / 8, shift = e * BITS % 8;
  const u32 codes =
      BITS == 8 ? choose_bytes(word, 0, 0x4240 + 0x101 * byte) : word >> 8 * byte & MASK << shift;
  const auto times = [&](int power, u32 sign) {
    return multiply_packed(scale, (sign | (127 + power - GAIN_POWER) << 7) * BOTH);
  };
  return multiply_add_packed(codes, times(133 - shift, 0), times(BITS - 1, SIGN));
}
#endif
