// The backward pass of add_norm.cu's RMS norm, which also makes its output again, so that none is kept.
// Block b takes rows b, b + blocks, ..., and leaves its share of the weight's gradient in row b of d_weight.
#include "cuda/common.cuh"

struct Args {
  const float* sum;    // (rows, COLUMNS): the residual that was normalised
  const float* d_sum;  // its gradient from later layers
  const float* weight;
  T* normed;  // comes as the gradient of the output, and leaves as the output
  float* d_residual;
  T* d_input;  // d_residual, rounded; or null
  float* d_weight;
  i64 rows;
  i64 blocks;
};

static_assert(COLUMNS % 4 == 0, "rows move in runs of four");
constexpr int RUNS = COLUMNS / 4, OWN = CEIL_DIV(RUNS, THREADS);
#define OWN_RUNS(i, run) \
  EACH (i, OWN)          \
    if (const int run = i * THREADS + thread_index(); run < RUNS)

template <class Item>
DEVICE Vector<Item, 4>& at(const Item* matrix, i64 row, int run) {
  return ((Vector<Item, 4>*)matrix)[row * RUNS + run];
}

KERNEL(THREADS, OWN <= 2 ? 2 : 1) ENTRY(const Args a) {
  auto& scratch =
      shared<float[2][WARPS][2]>();  // rows alternate between the halves, to need one barrier each
  Floats<4> weight[OWN] = {}, d_weight[OWN] = {};
  OWN_RUNS (i, run) weight[i] = at(a.weight, 0, run);
  int half = 0;
  for (i64 row = block_index(); row < a.rows; row += a.blocks, half ^= 1) {
    Floats<4> x[OWN] = {}, dx[OWN] = {};
    Vector<T, 4> dy[OWN] = {};
    OWN_RUNS (i, run)
      x[i] = at(a.sum, row, run), dx[i] = at(a.d_sum, row, run), dy[i] = at(a.normed, row, run);
    float squares = 0, along = 0;
    OWN_RUNS (i, run)
      EACH (e, 4) {
        squares = fmaf(x[i][e], x[i][e], squares);
        along = fmaf(widen(dy[i][e]) * weight[i][e], x[i][e], along);
      }
    squares = lane_sum(squares), along = lane_sum(along);
    if (lane_index() == 0) scratch[half][warp_index()][0] = squares, scratch[half][warp_index()][1] = along;
    sync_block();
    squares = along = 0;
    EACH (w, WARPS) squares += scratch[half][w][0], along += scratch[half][w][1];

    const float scale = inverse_sqrt(squares / COLUMNS + NORM_EPS);
    along *= scale / COLUMNS;
    OWN_RUNS (i, run) {
      Vector<T, 4> y, rounded;
      EACH (e, 4) {
        const float unit = x[i][e] * scale, g = widen(dy[i][e]);
        dx[i][e] += scale * (g * weight[i][e] - unit * along);
        d_weight[i][e] += g * unit;
        y[e] = narrow(unit * weight[i][e]), rounded[e] = narrow(dx[i][e]);
      }
      at(a.normed, row, run) = y, at(a.d_residual, row, run) = dx[i];
      if (a.d_input) at(a.d_input, row, run) = rounded;
    }
  }
  OWN_RUNS (i, run) at(a.d_weight, block_index(), run) = d_weight[i];
}
