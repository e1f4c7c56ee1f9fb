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

  // Writes the row's RMS norm, or LayerNorm.
  DEVICE void normalise(T* to, const Spread& weight, const float* bias,
                        float (&scratch)[2][THREADS / 32]) const {
    float mean = 0, squares = 0;
    if (LAYER_NORM) {
      EACH (i, OWN_RUNS)
        EACH (e, RUN) mean += run[i][e];
      mean = block_sum(mean, scratch[0]) / COLUMNS;
    }
    EACH (i, OWN_RUNS)
      EACH (e, RUN)
        if (inside(i)) squares = fmaf(run[i][e] - mean, run[i][e] - mean, squares);
    const float scale = inverse_sqrt(block_sum(squares, scratch[1]) / COLUMNS + NORM_EPS);
    EACH (i, OWN_RUNS) {
      if (!inside(i)) continue;
      Vector<T, RUN> normed;
      EACH (e, RUN)
        normed[e] = narrow((run[i][e] - mean) * scale * weight.run[i][e] +
                           (LAYER_NORM ? bias[own_run(i) * RUN + e] : 0));
      reinterpret_cast<Vector<T, RUN>*>(to)[own_run(i)] = normed;
    }
  }
};
