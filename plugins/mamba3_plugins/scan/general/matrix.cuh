// A float32 matrix spread over the registers of a block of 128 or 256 threads.
#pragma once
#include "cuda/common.cuh"

// Eight lanes share a row, each with four adjacent columns in every 32. Vectors in shared memory are padded
// with zeros to a multiple of 32.
template <int ROWS, int COLUMNS>
struct Matrix {
  static_assert(THREADS == 128 || THREADS == 256);
  static constexpr int APART = THREADS / 8;  // a thread's rows
  static constexpr int OWN_ROWS = CEIL_DIV(ROWS, 32) * 32 / APART, QUADS = CEIL_DIV(COLUMNS, 32);
  using Column = float[OWN_ROWS * APART];
  using Line = float[QUADS * 32];
  Floats<4> at[OWN_ROWS][QUADS];

  static DEVICE int row(int i) { return i * APART + thread_index() / 8; }
  static DEVICE int column(int j) { return j * 32 + thread_index() % 8 * 4; }
  static DEVICE bool inside(int i, int j, int e) {
    return (ROWS % 32 == 0 || row(i) < ROWS) && (COLUMNS % 32 == 0 || column(j) + e < COLUMNS);
  }
  static DEVICE Floats<4> quad(const Line& line, int j) {
    return *reinterpret_cast<const Floats<4>*>(line + column(j));
  }

  template <bool TRANSPOSED = false>
  DEVICE void load(const float* from) {
    EACH (i, OWN_ROWS)
      EACH (j, QUADS) {
        Words<4> bits = {};
        if (COLUMNS % 4 == 0 && !TRANSPOSED) {
          if (inside(i, j, 0)) bits = load_once(from + row(i) * COLUMNS + column(j));
        } else {
          EACH (e, 4)
            if (inside(i, j, e))
              bits[e] = as_bits(
                  from[TRANSPOSED ? (column(j) + e) * ROWS + row(i) : row(i) * COLUMNS + column(j) + e]);
        }
        EACH (e, 4) at[i][j][e] = as_float(bits[e]);
      }
  }

  DEVICE void store(float* to) const {
    EACH (i, OWN_ROWS)
      EACH (j, QUADS) {
        float* quad = to + row(i) * COLUMNS + column(j);
        if (COLUMNS % 4 == 0) {
          if (inside(i, j, 0)) *reinterpret_cast<Floats<4>*>(quad) = at[i][j];
        } else {
          EACH (e, 4)
            if (inside(i, j, e)) quad[e] = at[i][j][e];
        }
      }
  }

  // From f16, in two parts, so that other work can go on while the loads are under way.
  DEVICE void load_halves(const u16* from) {
    EACH (i, OWN_ROWS)
      EACH (j, QUADS) {
        const u16* quad = from + row(i) * COLUMNS + column(j);
        Words<2> bits = {};
        if (COLUMNS % 4 == 0) {
          if (inside(i, j, 0)) bits = *reinterpret_cast<const Words<2>*>(quad);
        } else {
          EACH (e, 4)
            if (inside(i, j, e)) bits[e / 2] |= u32(quad[e]) << e % 2 * 16;
        }
        at[i][j] = {as_float(bits[0]), as_float(bits[1])};
      }
  }
  DEVICE void widen_halves() {
    EACH (i, OWN_ROWS)
      EACH (j, QUADS) {
        const u32 bits[2] = {as_bits(at[i][j][0]), as_bits(at[i][j][1])};
        EACH (e, 4) at[i][j][e] = f16_to_float(u16(bits[e / 2] >> e % 2 * 16));
      }
  }

  // round(value, index) gives the bits.
  template <class Round>
  DEVICE void store_halves(u16* to, Round round) const {
    EACH (i, OWN_ROWS)
      EACH (j, QUADS) {
        u16* quad = to + row(i) * COLUMNS + column(j);
        Vector<u16, 4> halves;
        EACH (e, 4) halves[e] = round(at[i][j][e], row(i) * COLUMNS + column(j) + e);
        if (COLUMNS % 4 == 0) {
          if (inside(i, j, 0)) *reinterpret_cast<Vector<u16, 4>*>(quad) = halves;
        } else {
          EACH (e, 4)
            if (inside(i, j, e)) quad[e] = halves[e];
        }
      }
  }

  DEVICE void scale(float factor) {
    EACH (i, OWN_ROWS)
      EACH (j, QUADS)
        EACH (e, 4) at[i][j][e] *= factor;
  }

  // this += left (x) right, where left(row) is that row's element
  template <class Left>
  DEVICE void add_outer(Left left, const Line& right) {
    float factor[OWN_ROWS];
    EACH (i, OWN_ROWS) factor[i] = left(row(i));
    EACH (j, QUADS) {
      const Floats<4> values = quad(right, j);
      EACH (i, OWN_ROWS)
        EACH (e, 4) at[i][j][e] = fmaf(factor[i], values[e], at[i][j][e]);
    }
  }

  // this += weight * sum_r left[r] (x) right[r]
  template <int RANK>
  DEVICE void add_outer(float weight, const Column (&left)[RANK], const Line (&right)[RANK]) {
    EACH (r, RANK) add_outer([&](int row) { return weight * left[r][row]; }, right[r]);
  }

  // results[r] = this * lines[r]
  template <int RANK>
  DEVICE void multiply(Column (&results)[RANK], const Line (&lines)[RANK]) const {
    constexpr int SUMS = RANK * OWN_ROWS, RUN = SUMS % 8 ? SUMS & -SUMS : 8;
    float sums[SUMS] = {};
    EACH (r, RANK)
      EACH (j, QUADS) {
        const Floats<4> values = quad(lines[r], j);
        EACH (i, OWN_ROWS)
          EACH (e, 4) sums[r * OWN_ROWS + i] = fmaf(at[i][j][e], values[e], sums[r * OWN_ROWS + i]);
      }
    EACH (run, SUMS / RUN) {
      const float sum = lane_sum<8 / RUN>(scatter_sum<RUN, 8 / RUN>(sums + run * RUN));
      const int index = run * RUN + thread_index() % 8 / (8 / RUN);
      if (thread_index() % (8 / RUN) == 0) results[index / OWN_ROWS][row(index % OWN_ROWS)] = sum;
    }
  }
};
