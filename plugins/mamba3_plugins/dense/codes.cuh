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
// Weights e and e + WORD_CODES / 2 of a word, which lie sixteen bits apart. `scale` is in both halves.
DEVICE u32 weight_pair(u32 word, int e, u32 scale) {
  constexpr u32 BOTH = 0x10001, SIGN = 0x8000;
  constexpr u32 POWER = DTYPE == F16 ? 0x6400 : 0x4300;  // 1024 or 128: the last bit is worth one
  word >>= e * BITS;
  if (DTYPE == BF16 && BITS == 8)  // the mantissa takes seven bits, and the eighth chooses -128 or -256
    return multiply_packed(add_packed(mask_and_flip(word, 0x7f * BOTH, POWER * BOTH),
                                      mask_and_flip(word, 0x80 * BOTH, (SIGN | POWER | 0x80) * BOTH)),
                           scale);
  const u32 raised = mask_and_flip(word, (2 * ZERO - 1) * BOTH, POWER * BOTH);
  return multiply_packed(add_packed(raised, (SIGN | POWER | ZERO) * BOTH), scale);
}
#endif
