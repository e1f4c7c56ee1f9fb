// low = down input, and zero past the adapter's rank. A block takes RANKS rows of `down`.
#include "dense/low_rank.cuh"

constexpr int OWN = 2;  // pieces of each row that a thread holds at a time

DEVICE void load_piece(float (&x)[PIECE], const T* row, int column, int columns) {
  if (columns % PIECE == 0) {
    const Words<4> words = column < columns ? *reinterpret_cast<const Words<4>*>(row + column) : Words<4>{};
    EACH (e, PIECE) x[e] = element(words, e);
  } else {
    EACH (e, PIECE) x[e] = column + e < columns ? widen(row[column + e]) : 0;
  }
}

KERNEL(THREADS, TOKENS == 1 ? 3 : 2) ENTRY(const Args a) {
  allow_next_launch();
  const Share own = share_of(a, a.ranks / RANKS);
  const int first = own.part * RANKS, rank = own.factors.rank, inputs = a.inputs;
  float sums[TOKENS][RANKS] = {};
  for (int start = 0; start < inputs && first < rank; start += OWN * THREADS * PIECE) {
    const auto column = [&](int i) { return start + (i * THREADS + thread_index()) * PIECE; };
    Words<4> down[OWN][RANKS] = {};
    EACH (i, OWN)
      EACH (r, RANKS)
        if (column(i) < inputs && first + r < rank)
          down[i][r] = load_once(own.factors.down + i64(first + r) * padded(inputs) + column(i));
    await_previous_launch();
    EACH (t, TOKENS) {
      float x[OWN][PIECE];
      EACH (i, OWN)
        load_piece(x[i], a.input + (own.first + smaller(t, own.tokens - 1)) * inputs, column(i), inputs);
      EACH (i, OWN)
        EACH (e, PIECE)
          EACH (r, RANKS) sums[t][r] = fmaf(element(down[i][r], e), x[i][e], sums[t][r]);
    }
  }
  await_previous_launch();

  auto& partial = shared<float[TOKENS * RANKS][WARPS]>();
  EACH (t, TOKENS)
    EACH (r, RANKS)
      if (const float sum = lane_sum(sums[t][r]); lane_index() == 0)
        partial[t * RANKS + r][warp_index()] = sum;
  sync_block();
  if (const int at = thread_index(); at < own.tokens * RANKS) {
    float sum = 0;
    EACH (w, WARPS) sum += partial[at][w];
    a.low[(own.first + at / RANKS) * a.ranks + first + at % RANKS] = sum;
  }
}
