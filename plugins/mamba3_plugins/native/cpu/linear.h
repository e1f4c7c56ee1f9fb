// A linear layer in float32, on weights that stay as the bundle stores them: f32, f16 or bf16, and (out, in).
//
// So the weights are in memory once, and a step, which mostly waits for them, reads 16-bit ones in half the
// time.
#pragma once
#include <initializer_list>

#include "matrix.h"
#include "tasks.h"

namespace mamba3::cpu {

template <class T>
struct Linear {
  const float* x;     // (rows, depth)
  const T* weight;    // (columns, depth)
  const float* bias;  // (columns), or null
  float* y;           // (rows, columns)
  i64 rows, columns, depth;
  const float* residual;  // (rows, columns), or null
};

// A task takes this many outputs. Up to FEW_ROWS, transposing their weights would cost more than it saves.
constexpr i64 PANEL_COLUMNS = 64, FEW_ROWS = 32;
// A transposed panel of this depth fills half of a small second-level cache.
constexpr i64 PANEL_DEPTH = 1024;

template <class T>
void linear_panel(const Linear<T>& l, i64 first) {
  const i64 columns = least(PANEL_COLUMNS, l.columns - first);
  const Input x = {l.x, l.depth};
  const Matrix<const T> w = {l.weight + first * l.depth, l.depth};
  const Output y = {l.y + first, l.columns};
  if (l.rows <= FEW_ROWS || l.depth == 0) {
    dots<T>({y, x, w, l.rows, columns, l.depth});
  } else {
    // In strips of one tile's width, each of which a tile then reads in address order.
    float* panel = task_scratch.reserve(PANEL_DEPTH * PANEL_COLUMNS);
    for (i64 k = 0; k < l.depth; k += PANEL_DEPTH) {
      const i64 depth = least(PANEL_DEPTH, l.depth - k);
      for (i64 j = 0; j < columns; j += TILE_COLUMNS) {
        const i64 count = least(TILE_COLUMNS, columns - j);
        transpose({panel + j * depth, TILE_COLUMNS}, w.from(j, k), count, depth, padded(count));
      }
      multiply({y,
                plain(x.from(0, k)),
                {panel, TILE_COLUMNS},
                l.rows,
                columns,
                depth,
                k > 0,
                1,
                depth * TILE_COLUMNS});
    }
  }
  for (const Input addend : {Input{l.bias, 0}, Input{l.residual, l.columns}})
    for (i64 row = 0; addend.data && row < l.rows; ++row)
      for (i64 j = 0, left = columns; left > 0; j += LANES, left -= LANES)
        store(y[row] + j, load(y[row] + j, left) + load(addend[row] + first + j, left), left);
}

template <class T>
void linear(const Linear<T>& l, const Threads& threads) {
  if (l.rows == 0) return;
  share(threads, ceil_div(l.columns, PANEL_COLUMNS), l.rows * l.depth * PANEL_COLUMNS,
        [&](i64 begin, i64 end) {
          for (i64 panel = begin; panel < end; ++panel) linear_panel(l, panel * PANEL_COLUMNS);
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
