// out (rows, COLUMNS) = value * SiLU(gate), where each row of the input is a value and then its gate.
#include "dense/dense.cuh"

struct Args {
  const T* input;
  T* out;
  i64 rows;
};

KERNEL(THREADS, 1) ENTRY(const Args a) {
  allow_next_launch();
  await_previous_launch();
  constexpr int PIECES = COLUMNS / PIECE;
  const i64 index = i64(block_index()) * THREADS + thread_index(), row = index / PIECES;
  if (row >= a.rows) return;
  const Piece* from = reinterpret_cast<const Piece*>(a.input) + row * PIECES + index;
  Piece value = from[0];
  const Piece gate = from[PIECES];
  EACH (e, PIECE) {
    const float g = widen(gate[e]);
    value[e] = narrow(widen(value[e]) *
                      (DTYPE == F32 ? silu(g) : fast_divide(g, 1.0f + fast_exp2(-1.44269504f * g))));
  }
  reinterpret_cast<Piece*>(a.out)[index] = value;
}
