// A linear layer in float32, on weights that stay as the bundle stores them: (out, in) in f32, f16 or bf16,
// or in blocks of 8- or 4-bit codes.
//
// So the weights are in memory once, and a step, which mostly waits for them, is as short as they are small.
#pragma once
#include <initializer_list>

#include "matrix.h"
#include "quantized.h"
#include "tasks.h"

namespace mamba3::cpu {

// Y = X W' + bias + residual.
struct Linear {
  Output y;           // (rows, columns)
  Input x;            // (rows, depth)
  const float* bias;  // (columns), or null
  Input residual;     // (rows, columns), or null
  i64 rows, columns, depth;
};

// A task takes this many outputs. Up to FEW_ROWS, transposing their weights would cost more than it saves.
constexpr i64 PANEL_COLUMNS = 64, FEW_ROWS = 32;
// A transposed panel of this depth fills half of a small second-level cache.
constexpr i64 PANEL_DEPTH = 1024, PANEL_FLOATS = PANEL_DEPTH * PANEL_COLUMNS;

// For many rows. fill(to, column, count, k, depth) transposes `count` rows of the weights, from their k-th.
template <class Fill>
void multiply_by_panel(const Linear& l, i64 first, i64 columns, float* panel, const Fill& fill) {
  for (i64 k = 0; k < l.depth; k += PANEL_DEPTH) {
    // In strips of one tile's width, each of which a tile then reads in address order.
    const i64 depth = least(PANEL_DEPTH, l.depth - k), strip = grouped<4>(depth) * TILE_COLUMNS;
    for (i64 j = 0; j < columns; j += TILE_COLUMNS)
      fill({panel + j / TILE_COLUMNS * strip, TILE_COLUMNS}, j, least(TILE_COLUMNS, columns - j), k, depth);
    multiply({l.y.from(0, first),
              plain(l.x.from(0, k)),
              {panel, TILE_COLUMNS},
              l.rows,
              columns,
              depth,
              k > 0,
              1,
              strip});
  }
}

// Calls product(first, columns) for each panel of Y, and then adds the bias and the residual to it.
template <class Product>
void each_panel(const Linear& l, const Threads& threads, const Product& product) {
  share(threads, ceil_div(l.columns, PANEL_COLUMNS), l.rows * l.depth * PANEL_COLUMNS,
        [&](i64 begin, i64 end) {
          for (i64 first = begin * PANEL_COLUMNS; first < end * PANEL_COLUMNS; first += PANEL_COLUMNS) {
            const i64 columns = least(PANEL_COLUMNS, l.columns - first);
            const Output y = l.y.from(0, first);
            product(first, columns);
            for (const Input addend : {Input{l.bias, 0}, l.residual})
              for (i64 row = 0; addend.data && row < l.rows; ++row)
                for (i64 j = 0, left = columns; left > 0; j += LANES, left -= LANES)
                  store(y[row] + j, load(y[row] + j, left) + load(addend[row] + first + j, left), left);
          }
        });
}

template <class T>
void linear(const Linear& l, const T* weight, const Threads& threads) {
  each_panel(l, threads, [&](i64 first, i64 columns) {
    const Matrix<const T> w = {weight + first * l.depth, l.depth};
    if (l.rows <= FEW_ROWS || l.depth == 0)
      return dots<T>({l.y.from(0, first), l.x, w, l.rows, columns, l.depth});
    multiply_by_panel(l, first, columns, task_scratch.reserve(PANEL_FLOATS),
                      [&](Output to, i64 column, i64 count, i64 k, i64 depth) {
                        transpose(to, w.from(column, k), count, depth, padded(count));
                      });
  });
}

// A quantised weight as it is stored.
struct Blocks {
  const std::uint8_t* codes;  // (columns, blocks, bytes of a block)
  const void* scales;         // (columns, blocks)
  void (*widen)(float* to, const void* scales, i64 first, i64 count);
  int block_bits;
};

// These scales in float32, and then a vector of zeros.
template <class T>
void widen_scales(float* to, const void* scales, i64 first, i64 count) {
  const T* from = static_cast<const T*>(scales) + first;
  for (i64 i = 0; i < count; i += LANES) {
    prefetch(from + i, count * sizeof(T));  // the next panel's
    store(to + i, load(from + i, count - i));
  }
  store(to + count, Floats{});
}

template <int BITS>
void quantized_linear(const Linear& l, const Blocks& weight, const Threads& threads) {
  const i64 blocks = ceil_div(l.depth, i64(1) << weight.block_bits), codes = blocks << weight.block_bits;
  const bool few = l.rows <= FEW_ROWS || l.depth == 0;
  const i64 groups = ceil_div(codes, GROUP<BITS>), width = groups * PREPARED<BITS>;
  const i64 row_bytes = codes * BITS / 8;
  const Output prepared = {few ? linear_scratch.reserve(l.rows * width) : nullptr, width};
  share(threads, few ? l.rows : 0, width, [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) prepare<BITS>(prepared[row], l.x[row], l.depth, groups);
  });
  each_panel(l, threads, [&](i64 first, i64 columns) {
    float* panel = task_scratch.reserve(PANEL_FLOATS + PANEL_COLUMNS * blocks + LANES);
    weight.widen(panel + PANEL_FLOATS, weight.scales, first * blocks, columns * blocks);
    const Quantized<BITS> w = {
        {weight.codes + first * row_bytes, row_bytes}, {panel + PANEL_FLOATS, blocks}, weight.block_bits};
    if (few) return dots(l.y.from(0, first), prepared, w, l.rows, columns);
    multiply_by_panel(l, first, columns, panel, [&](Output to, i64 column, i64 count, i64 k, i64 depth) {
      transpose(to, w.from(column), count, k, depth);
    });
  });
}

inline void rms_norm(Output y, Input x, const float* weight, float epsilon, i64 rows, i64 width,
                     const Threads& threads) {
  share(threads, rows, 8 * width, [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      const float scale = norm_scale(x[row], width, epsilon);
      for (i64 j = 0, left = width; left > 0; j += LANES, left -= LANES)
        store(y[row] + j, load(x[row] + j, left) * scale * load(weight + j, left), left);
    }
  });
}

}  // namespace mamba3::cpu
