// Matrix products on one thread, in float32, for any sizes. They touch nothing outside their operands.
#pragma once
#include "vector.h"

namespace mamba3::cpu {

// Element (i, j) is at data[i * stride + j].
template <class T>
struct Matrix {
  T* data;
  i64 stride;

  T* operator[](i64 row) const { return data + row * stride; }
  Matrix from(i64 row, i64 column = 0) const { return {data + row * stride + column, stride}; }
  operator Matrix<const T>() const { return {data, stride}; }
};
using Input = Matrix<const float>;
using Output = Matrix<float>;

// A product's left operand is read one number at a time, so it may be transposed at no cost.
struct Strided {
  const float* data;
  i64 down, across;
};
INLINE Strided plain(Input a) { return {a.data, a.stride, 1}; }
INLINE Strided transposed(Input a) { return {a.data, 1, a.stride}; }

// A tile's sums stay in registers, beside one row of B and one number of A.
constexpr int TILE_ROWS = 6, TILE_VECTORS = REGISTERS / 8, TILE_COLUMNS = TILE_VECTORS * LANES;

// C = A B, or C = keep C + A B. The rows of B must be readable up to padded(columns).
struct Product {
  Output c;   // (rows, columns)
  Strided a;  // (rows, depth)
  Input b;    // (depth, columns)
  i64 rows, columns, depth;
  bool accumulate = false;
  float keep = 1;
  i64 strip = TILE_COLUMNS;  // in B, from one tile's first column to the next's
};

// Only a tile of one vector may reach past the last column.
template <int ROWS, int VECTORS>
INLINE void multiply_tile(const Product& p, i64 row, i64 column) {
  const i64 count = VECTORS == 1 ? p.columns - column : LANES;
  const Output c = p.c.from(row, column);
  Floats total[ROWS][VECTORS];
  UNROLL for (int i = 0; i < ROWS; ++i) {
    UNROLL for (int j = 0; j < VECTORS; ++j) {
      total[i][j] = p.accumulate ? load(c[i] + j * LANES, count) * p.keep : Floats{};
    }
  }
  const float *a = p.a.data + row * p.a.down,
              *b = p.b.data + column / TILE_COLUMNS * p.strip + column % TILE_COLUMNS;
  const i64 down = p.a.down, across = p.a.across, stride = p.b.stride;
  UNROLL for (int i = 0; i < ROWS; ++i) prefetch(c[i], ROWS * c.stride * sizeof(float));  // the tile below
#pragma GCC unroll 4
  for (i64 left = p.depth; left > 0; --left, a += across, b += stride) {
    Floats right[VECTORS];
    UNROLL for (int j = 0; j < VECTORS; ++j) right[j] = load(b + j * LANES);
    UNROLL for (int i = 0; i < ROWS; ++i) {
      UNROLL for (int j = 0; j < VECTORS; ++j) total[i][j] += a[i * down] * right[j];
    }
  }
  UNROLL for (int i = 0; i < ROWS; ++i) {
    UNROLL for (int j = 0; j < VECTORS; ++j) store(c[i] + j * LANES, total[i][j], count);
  }
}

template <int ROWS>
void multiply_rows(const Product& p, i64 row) {
  i64 column = 0;
  for (; column + TILE_COLUMNS <= p.columns; column += TILE_COLUMNS)
    multiply_tile<ROWS, TILE_VECTORS>(p, row, column);
  if constexpr (TILE_VECTORS > 2)
    if (column + 2 * LANES <= p.columns) multiply_tile<ROWS, 2>(p, row, column), column += 2 * LANES;
  for (; column < p.columns; column += LANES) multiply_tile<ROWS, 1>(p, row, column);
}

inline void multiply(const Product& p) {
  i64 row = 0;
  for (; row + TILE_ROWS <= p.rows && row + 8 != p.rows; row += TILE_ROWS) multiply_rows<TILE_ROWS>(p, row);
  for (; row + 4 <= p.rows; row += 4) multiply_rows<4>(p, row);
  for (; row < p.rows; ++row) multiply_rows<1>(p, row);
}

// Y = X W', for an X of few rows. W is read as it is stored, once, and an element of Y has the same bits
// wherever its rows lie in X and W.
template <class T>
struct Dots {
  Output y;           // (rows, columns)
  Input x;            // (rows, depth)
  Matrix<const T> w;  // (columns, depth)
  i64 rows, columns, depth;
};

constexpr int DOTS = REGISTERS / 2;  // in one tile

template <int ROWS, class T>
void dot_tile(const Dots<T>& d, i64 row, i64 column) {
  constexpr int COLUMNS = DOTS / ROWS;
  const i64 count = least(COLUMNS, d.columns - column), depth = d.depth;
  const Input x = d.x.from(row);
  const T* w[COLUMNS];
  UNROLL for (int j = 0; j < COLUMNS; ++j) w[j] = d.w[column + least(j, count - 1)];
  Floats total[DOTS] = {};
  const auto add = [&](i64 k, i64 lanes) __attribute__((always_inline)) {
    Floats inputs[ROWS];
    UNROLL for (int i = 0; i < ROWS; ++i) inputs[i] = in_register(load(x[i] + k, lanes));
    UNROLL for (int j = 0; j < COLUMNS; ++j) {
      const Floats weights = in_register(load(w[j] + k, lanes));
      UNROLL for (int i = 0; i < ROWS; ++i) total[i * COLUMNS + j] += weights * inputs[i];
    }
  };
  // Rows are too short for the hardware's prefetcher, so fetch those of a later tile, in address order.
  constexpr int STEP_BYTES = COLUMNS * LANES * sizeof(T);
  i64 k = 0, ahead = 2 * DOTS * d.w.stride * sizeof(T);
  for (; k + LANES <= depth; k += LANES, ahead += STEP_BYTES) {
    UNROLL for (int line = 0; line < STEP_BYTES; line += 64) prefetch<SECOND_LEVEL>(w[0], ahead + line);
    add(k, LANES);
  }
  if (k < depth) add(k, depth - k);
  float results[DOTS];
  UNROLL for (int i = 0; i < DOTS; i += LANES) store(results + i, sums(total + i));
  UNROLL for (int i = 0; i < ROWS; ++i) {
    if (count == COLUMNS)  // a copy of known size is one instruction
      std::memcpy(d.y[row + i] + column, results + i * COLUMNS, COLUMNS * sizeof(float));
    else
      std::memcpy(d.y[row + i] + column, results + i * COLUMNS, count * sizeof(float));
  }
}

template <class T>
void dots(const Dots<T>& d) {
  for (i64 first = 0; first < d.columns; first += DOTS) {
    const i64 end = least(first + DOTS, d.columns);
    i64 row = 0;
    for (; row + 4 <= d.rows; row += 4)
      for (i64 column = first; column < end; column += DOTS / 4) dot_tile<4>(d, row, column);
    for (; row < d.rows; ++row) dot_tile<1>(d, row, first);
  }
}

// `to` gets the transpose of the (rows, columns) matrix `from`, and zeros in its columns from rows to
// `width`.
template <class T>
void transpose(Output to, Matrix<const T> from, i64 rows, i64 columns, i64 width) {
  for (i64 row = 0; row < width; row += LANES) {
    for (i64 column = 0; column < columns; column += LANES) {
      if (row + LANES <= rows && column + LANES <= columns) {
        Floats v[LANES];
        UNROLL for (int i = 0; i < LANES; ++i) v[i] = load(from[row + i] + column);
        transpose(v);
        UNROLL for (int i = 0; i < LANES; ++i) store(to[column + i] + row, v[i]);
      } else {
        Floats v[LANES] = {};
        for (i64 i = 0; i < least(LANES, rows - row); ++i)
          v[i] = load(from[row + i] + column, columns - column);
        transpose(v);
        for (i64 i = 0; i < least(LANES, columns - column); ++i)
          store(to[column + i] + row, v[i], width - row);
      }
    }
  }
}

}  // namespace mamba3::cpu
