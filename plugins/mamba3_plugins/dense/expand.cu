// out = up^T low, which is zero for a row without an adapter. A thread takes one piece of the outputs.
#include "dense/low_rank.cuh"

constexpr int AT_ONCE = 16;  // rows of `up` that a thread holds

// In decoding, all blocks of both kernels must be resident at once, which limits their registers.
KERNEL(THREADS, TOKENS == 1 ? 8 : 4) ENTRY(const Args a) {
  allow_next_launch();
  const int outputs = a.outputs;
  const Share own = share_of(a, CEIL_DIV(outputs, THREADS * PIECE));
  const int column = (own.part * THREADS + thread_index()) * PIECE;
  const int rank = column < outputs ? own.factors.rank : 0;
  float sums[TOKENS][PIECE] = {};
  for (int first = 0; first < rank; first += AT_ONCE) {
    Words<4> up[AT_ONCE] = {};
    EACH (r, AT_ONCE)
      if (first + r < rank) up[r] = load_once(own.factors.up + i64(first + r) * padded(outputs) + column);
    await_previous_launch();
    EACH (quad, AT_ONCE / 4)
      EACH (t, TOKENS) {
        const float* from = a.low + (own.first + smaller(t, own.tokens - 1)) * a.ranks + first;
        const Floats<4> x = reinterpret_cast<const Floats<4>*>(from)[quad];
        EACH (r, 4)
          EACH (e, PIECE) sums[t][e] = fmaf(element(up[4 * quad + r], e), x[r], sums[t][e]);
      }
  }
  await_previous_launch();

  EACH (t, TOKENS) {
    if (t >= own.tokens || column >= outputs) continue;
    T* to = a.out + (own.first + t) * outputs + column;
    Vector<T, PIECE> piece;
    EACH (e, PIECE) piece[e] = narrow(sums[t][e]);
    if (outputs % PIECE == 0)
      *reinterpret_cast<Vector<T, PIECE>*>(to) = piece;
    else
      EACH (e, PIECE)
        if (column + e < outputs) to[e] = piece[e];
  }
}
