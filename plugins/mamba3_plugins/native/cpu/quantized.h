// Products with 8- or 4-bit weights, in float32. The codes are read as they are stored, and x is not rounded.
//
// A weight is (code - 2^(BITS - 1)) * scale, with one scale for each block of a row. Codes are read a vector
// of 32-bit words at a time, and each mask then picks the same field of every word.
#pragma once
#include "matrix.h"

namespace mamba3::cpu {

template <int BITS>
constexpr int FIELDS = 32 / BITS;  // the codes in a word, the first in its lowest bits
template <int BITS>
constexpr int GROUP = FIELDS<BITS> * LANES;  // the codes in a vector

constexpr int LEAST_BLOCK = 32;

// A matrix of (columns, depth) whose rows are padded to whole blocks.
template <int BITS>
struct Quantized {
  Matrix<const std::uint8_t> codes;
  Input scales;    // (columns, blocks), and readable for LANES more floats, which must be finite
  int block_bits;  // the base-2 logarithm of a block's size

  Quantized from(i64 column) const { return {codes.from(column), scales.from(column), block_bits}; }
};

template <int BITS>
constexpr float ZERO = 1 << (BITS - 1);  // the code of a weight of 0

// This field's codes, times `place`. A code stays where it is in its word, which saves a shift, except in the
// last field, where it would be read as a sign.
template <int BITS>
INLINE Floats unpack(Bits words, int field) {
  const Bits codes =
      field == FIELDS<BITS> - 1 ? words >> (32 - BITS) : words & ((1u << BITS) - 1) << BITS * field;
  return __builtin_convertvector(Ints(codes), Floats);
}

template <int BITS>
constexpr float place(int field) {
  return field == FIELDS<BITS> - 1 ? 1 : 1 << BITS * field;
}

// The same, less the zero.
template <int BITS>
INLINE Floats centred(Bits words, int field) {
  return unpack<BITS>(words, field) - ZERO<BITS> * place<BITS>(field);
}

// The bits of `count` words, and zeros after them.
INLINE Floats load_words(const std::uint8_t* from, i64 count) {
  return load(reinterpret_cast<const float*>(from), count);
}

template <int BITS>
constexpr i64 grouped(i64 depth) {
  return ceil_div(depth, GROUP<BITS>) * GROUP<BITS>;
}

// The floats that `prepare` writes for each group.
template <int BITS>
constexpr int PREPARED = GROUP<BITS> + LANES;

// Lays out each group of a row of x for `dot_tile`: one vector for each field, divided by its place, and then
// what the codes' zero takes from each word's sum. Past `depth`, x is 0.
template <int BITS>
void prepare(float* to, const float* x, i64 depth, i64 groups) {
  for (i64 k = 0; k < groups * GROUP<BITS>; k += GROUP<BITS>, to += PREPARED<BITS>) {
    Floats v[FIELDS<BITS>], total = {};
    UNROLL for (int i = 0; i < FIELDS<BITS>; ++i) {
      const i64 at = least(k + i * LANES, depth);
      v[i] = load(x + at, depth - at);
    }
    deinterleave<FIELDS<BITS>>(v);
    UNROLL for (int i = 0; i < FIELDS<BITS>; ++i) store(to + i * LANES, v[i] / place<BITS>(i)), total += v[i];
    store(to + GROUP<BITS>, total * -ZERO<BITS>);
  }
}

constexpr i64 CODES_AHEAD_BYTES = 4096;

// Y = X W' for up to ROWS rows of an X that `prepare` wrote, and up to LANES rows of W. Several rows share
// the work of making each weight. One row instead applies the zero and the scale to each word's sum.
template <int ROWS, int BITS>
void dot_tile(Output y, Input x, const Quantized<BITS>& w, i64 rows, i64 columns) {
  constexpr int COLUMNS = least(4, DOTS / ROWS), BYTES = 4 * LANES;
  const i64 words = w.codes.stride / 4;
  const Ints lane_blocks = lane_numbers() * FIELDS<BITS> >> w.block_bits;
  const float* inputs[ROWS];
  UNROLL for (int i = 0; i < ROWS; ++i) inputs[i] = x[least(i, rows - 1)];
  Floats totals[ROWS][LANES];
  for (i64 first = 0; first < LANES; first += COLUMNS) {
    const std::uint8_t* codes[COLUMNS];
    const float* scales[COLUMNS];
    UNROLL for (int j = 0; j < COLUMNS; ++j) {
      const i64 column = least(first + j, columns - 1);
      codes[j] = w.codes[column], scales[j] = w.scales[column];
    }
    Floats total[ROWS][COLUMNS] = {};
    const auto add = [&](i64 word, i64 count) __attribute__((always_inline)) {
      const i64 block = word * FIELDS<BITS> >> w.block_bits, k = word * (FIELDS<BITS> + 1);
      Bits packed[COLUMNS];
      Floats scale[COLUMNS], unscaled[COLUMNS];
      UNROLL for (int j = 0; j < COLUMNS; ++j) {
        // Rows are too short for the hardware's prefetcher, so fetch later ones, in address order.
        prefetch(codes[0], CODES_AHEAD_BYTES + COLUMNS * (w.codes.stride + 4 * word) + j * BYTES);
        packed[j] = Bits(in_register(load_words(codes[j] + 4 * word, count)));
        const float* own = scales[j] + block;
        scale[j] = GROUP<BITS> <= LEAST_BLOCK ? splat(*own) : permute(load(own), lane_blocks);
        unscaled[j] = load(inputs[0] + k + GROUP<BITS>);
      }
      UNROLL for (int field = 0; field < FIELDS<BITS>; ++field) {
        Floats given[ROWS];
        UNROLL for (int i = 0; i < ROWS; ++i) given[i] = in_register(load(inputs[i] + k + field * LANES));
        UNROLL for (int j = 0; j < COLUMNS; ++j) {
          if constexpr (ROWS == 1) {
            unscaled[j] += unpack<BITS>(packed[j], field) * given[0];
          } else {
            const Floats weights = centred<BITS>(packed[j], field) * scale[j];
            UNROLL for (int i = 0; i < ROWS; ++i) total[i][j] += weights * given[i];
          }
        }
      }
      if constexpr (ROWS == 1) {
        UNROLL for (int j = 0; j < COLUMNS; ++j) total[0][j] += unscaled[j] * scale[j];
      }
    };
    i64 word = 0;
    for (; word + LANES <= words; word += LANES) add(word, LANES);
    if (word < words) add(word, words - word);
    UNROLL for (int i = 0; i < ROWS; ++i) {
      UNROLL for (int j = 0; j < COLUMNS; ++j) totals[i][first + j] = total[i][j];
    }
  }
  for (i64 i = 0; i < rows; ++i) store(y[i], sums(totals[i]), columns);
}

template <int BITS>
void dots(Output y, Input x, const Quantized<BITS>& w, i64 rows, i64 columns) {
  for (i64 first = 0; first < columns; first += LANES) {
    const i64 count = least(LANES, columns - first);
    for (i64 row = 0; row < rows; row += 4) {  // two single rows cost about as much as a tile of four
      const auto tile = row + 1 == rows ? dot_tile<1, BITS> : dot_tile<4, BITS>;
      tile(y.from(row, first), x.from(row), w.from(first), least(4, rows - row), count);
    }
  }
}

// `to` gets the transpose of `rows` rows of W, from their weight `first`, which starts a group. It is written
// up to a whole word of `depth`, and up to padded(rows).
template <int BITS>
void transpose(Output to, const Quantized<BITS>& w, i64 rows, i64 first, i64 depth) {
  for (i64 row = 0; row < rows; row += LANES) {
    const i64 last = least(LANES, rows - row) - 1;
    for (i64 k = 0; k < depth; k += GROUP<BITS>) {
      const i64 words = least(LANES, ceil_div(depth - k, FIELDS<BITS>));
      Floats packed[LANES], scale = {};
      UNROLL for (int i = 0; i < LANES; ++i) {
        packed[i] = load_words(w.codes[row + least(i, last)] + (first + k) * BITS / 8, words);
      }
      transpose(packed);
      for (i64 word = 0, block = -1; word < words; ++word) {
        const i64 at = k + word * FIELDS<BITS>;
        if (block != (first + at) >> w.block_bits) {
          block = (first + at) >> w.block_bits;
          UNROLL for (int i = 0; i < LANES; ++i) scale[i] = w.scales[row + least(i, last)][block];
        }
        UNROLL for (int field = 0; field < FIELDS<BITS>; ++field) {
          const Floats steps = centred<BITS>(Bits(packed[word]), field) / place<BITS>(field);
          store(to[at + field] + row, steps * scale);
        }
      }
    }
  }
}

}  // namespace mamba3::cpu
