// The backward pass of swiglu.cu, which also makes its output again, so that none is kept.
#include "cuda/common.cuh"

struct Args {
  const T* input;  // (rows, 2 COLUMNS): a value and then its gate
  T* d_input;
  T* out;  // (rows, COLUMNS): comes as the gradient of the output, and leaves as the output
  i64 rows;
};

constexpr int PIECE = 16 / sizeof(T), PIECES = COLUMNS / PIECE;
static_assert(COLUMNS % PIECE == 0, "rows move in pieces of sixteen bytes");
using Piece = Vector<T, PIECE>;

KERNEL(THREADS, 4) ENTRY(const Args a) {
  const i64 index = i64(block_index()) * THREADS + thread_index(), row = index / PIECES;
  if (row >= a.rows) return;
  const Piece* from = reinterpret_cast<const Piece*>(a.input) + row * PIECES + index;
  Piece value = from[0], gate = from[PIECES], out = reinterpret_cast<Piece*>(a.out)[index];
  EACH (e, PIECE) {
    const float v = widen(value[e]), g = widen(gate[e]), d = widen(out[e]);
    const float open = DTYPE == F32 ? sigmoid(g) : fast_divide(1.0f, 1.0f + fast_exp2(-1.44269504f * g));
    out[e] = narrow(v * g * open);
    value[e] = narrow(d * g * open);
    gate[e] = narrow(d * v * open * (1 + g * (1 - open)));
  }
  Piece* to = reinterpret_cast<Piece*>(a.d_input) + row * PIECES + index;
  to[0] = value, to[PIECES] = gate, reinterpret_cast<Piece*>(a.out)[index] = out;
}
