// What the kernels between the scans of a language model share. The residual is always float32.
#pragma once
#include "cuda/common.cuh"

// Elements that move together: sixteen bytes' worth, where rows of COLUMNS keep that alignment.
constexpr int PIECE = COLUMNS % (16 / sizeof(T)) ? 1 : 16 / sizeof(T);
using Piece = Vector<T, PIECE>;

// A row of COLUMNS floats, spread over the block in runs of up to four.
constexpr int RUN = COLUMNS % 4 ? 1 : 4, OWN_RUNS = CEIL_DIV(COLUMNS / RUN, THREADS);
DEVICE int own_run(int i) { return i * THREADS + thread_index(); }
DEVICE bool inside(int i) { return COLUMNS / RUN % THREADS == 0 || own_run(i) < COLUMNS / RUN; }

struct Spread {
  Floats<RUN> run[OWN_RUNS];

  DEVICE void load(const float* from) {
    EACH (i, OWN_RUNS)
      run[i] = inside(i) ? reinterpret_cast<const Floats<RUN>*>(from)[own_run(i)] : Floats<RUN>{};
  }
};

// Each row's sum of term(element, row) over the block, in every thread. Each call needs scratch of its own.
template <int ROWS>
DEVICE void row_sums(float (&sums)[ROWS], const Spread (&rows)[ROWS], float (*scratch)[WARPS], auto term) {
  EACH (r, ROWS) {
    float sum = 0;
    EACH (i, OWN_RUNS)
      EACH (e, RUN)
        if (inside(i)) sum += term(rows[r].run[i][e], r);
    sum = lane_sum(sum);
    if (lane_index() == 0) scratch[r][warp_index()] = sum;
  }
  sync_block();
  EACH (r, ROWS) {
    sums[r] = 0;
    EACH (w, WARPS) sums[r] += scratch[r][w];
  }
}

// Writes the rows' RMS norms, or LayerNorms, `stride` elements apart. It takes 2 ROWS rows of scratch.
template <int ROWS>
DEVICE void normalise(T* to, int stride, const Spread (&rows)[ROWS], const Spread& weight, const float* bias,
                      float (*scratch)[WARPS]) {
  float mean[ROWS] = {}, squares[ROWS];
  if (LAYER_NORM) row_sums(mean, rows, scratch + ROWS, [](float x, int) { return x * (1.0f / COLUMNS); });
  row_sums(squares, rows, scratch, [&](float x, int r) { return (x - mean[r]) * (x - mean[r]); });
  EACH (r, ROWS) {
    const float scale = inverse_sqrt(squares[r] * (1.0f / COLUMNS) + NORM_EPS);
    EACH (i, OWN_RUNS) {
      if (!inside(i)) continue;
      Vector<T, RUN> normed;
      EACH (e, RUN)
        normed[e] = narrow((rows[r].run[i][e] - mean[r]) * scale * weight.run[i][e] +
                           (LAYER_NORM ? bias[own_run(i) * RUN + e] : 0));
      reinterpret_cast<Vector<T, RUN>*>(to + r * stride)[own_run(i)] = normed;
    }
  }
}
