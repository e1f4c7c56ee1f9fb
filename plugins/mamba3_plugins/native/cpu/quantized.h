// Products with 8- or 4-bit weights, in float32. The codes are read as they are stored, and x is not rounded.
//
// A weight is (code - 2^(BITS - 1)) * scale, with one scale for each block of a row. Codes are read a vector
// of 32-bit words at a time, and each shift then unpacks the same field of every word.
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
INLINE Floats unpack(Bits words, int field) {
#if defined(__AVX512F__)
  if constexpr (BITS == 4) {  // a permutation reads only the low four bits of each index
    const Floats values = __builtin_convertvector(lane_numbers() - 8, Floats);
    return Floats(_mm512_permutexvar_ps(__m512i(words >> 4 * field), __m512(values)));
  }
#endif
  const Bits twos_complement = words ^ (BITS == 4 ? 0x88888888 : 0x80808080);
  return __builtin_convertvector(Ints(twos_complement << (32 - BITS * (field + 1))) >> (32 - BITS), Floats);
}

// `count` words, and zeros after them.
INLINE Bits load_words(const std::uint8_t* from, i64 count) {
  return Bits(load(reinterpret_cast<const float*>(from), count));
}

template <int BITS>
constexpr i64 grouped(i64 depth) {
  return ceil_div(depth, GROUP<BITS>) * GROUP<BITS>;
}

// Orders each group of a row of x as its codes are unpacked, field by field, with zeros up to `width`.
template <int BITS>
void order_by_field(float* to, const float* x, i64 depth, i64 width) {
  for (i64 k = 0; k < width; k += GROUP<BITS>) {
    Floats v[FIELDS<BITS>];
    UNROLL for (int i = 0; i < FIELDS<BITS>; ++i) {
      const i64 at = least(k + i * LANES, depth);
      v[i] = load(x + at, depth - at);
    }
    deinterleave<FIELDS<BITS>>(v);
    UNROLL for (int i = 0; i < FIELDS<BITS>; ++i) store(to + k + i * LANES, v[i]);
  }
}

constexpr i64 CODES_AHEAD_BYTES = 4096;

// Y = X W' for up to ROWS rows of an X that `order_by_field` wrote, and up to LANES rows of W. An element of
// Y has the same bits wherever its rows lie in X and W.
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
      const i64 k = word * FIELDS<BITS>;
      Bits packed[COLUMNS];
      Floats scale[COLUMNS];
      UNROLL for (int j = 0; j < COLUMNS; ++j) {
        // Rows are too short for the hardware's prefetcher, so fetch later ones, in address order.
        prefetch(codes[0], CODES_AHEAD_BYTES + COLUMNS * (w.codes.stride + 4 * word) + j * BYTES);
        packed[j] = load_words(codes[j] + 4 * word, count);
        const float* own = scales[j] + (k >> w.block_bits);
        scale[j] = GROUP<BITS> <= LEAST_BLOCK ? splat(*own) : permute(load(own), lane_blocks);
      }
      UNROLL for (int field = 0; field < FIELDS<BITS>; ++field) {
        Floats given[ROWS];
        UNROLL for (int i = 0; i < ROWS; ++i) given[i] = in_register(load(inputs[i] + k + field * LANES));
        UNROLL for (int j = 0; j < COLUMNS; ++j) {
          const Floats weights = unpack<BITS>(packed[j], field) * scale[j];
          UNROLL for (int i = 0; i < ROWS; ++i) total[i][j] += weights * given[i];
        }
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
    for (i64 row = 0; row < rows; row += 4) {  // unpacking twice costs more than two rows that are not needed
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
        packed[i] = Floats(load_words(w.codes[row + least(i, last)] + (first + k) * BITS / 8, words));
      }
      transpose(packed);
      for (i64 word = 0, block = -1; word < words; ++word) {
        const i64 at = k + word * FIELDS<BITS>;
        if (block != (first + at) >> w.block_bits) {
          block = (first + at) >> w.block_bits;
          UNROLL for (int i = 0; i < LANES; ++i) scale[i] = w.scales[row + least(i, last)][block];
        }
        UNROLL for (int field = 0; field < FIELDS<BITS>; ++field) {
          store(to[at + field] + row, unpack<BITS>(Bits(packed[word]), field) * scale);
        }
      }
    }
  }
}

}  // namespace mamba3::cpu
