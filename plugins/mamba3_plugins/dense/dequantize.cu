// Rows of a quantised weight as T: for cuBLAS, or the rows that `ids` names, for an embedding.
#include "dense/codes.cuh"

struct Args {
  const u32* codes;  // (weight rows, ROW_WORDS)
  const T* scales;   // (weight rows, BLOCKS)
  const i64* ids;    // (rows), each within the weight; or null, for the rows from `first`
  T* out;            // (rows, COLUMNS)
  i64 first, rows;
};

// A thread takes OWN runs of eight weights, and has all their loads in flight at once.
constexpr int RUN = 8, RUNS = CEIL_DIV(COLUMNS, RUN);
using Run = Words<RUN / WORD_CODES>;

KERNEL(THREADS, 4) ENTRY(const Args a) {
  const auto index = [](int i) { return (block_index() * OWN + i) * THREADS + thread_index(); };
  Run codes[OWN] = {};
  T scales[OWN] = {};
  EACH (i, OWN)
    if (const u32 row = index(i) / RUNS, run = index(i) % RUNS; row < a.rows) {
      const i64 source = a.ids ? a.ids[row] : a.first + row;
      codes[i] = reinterpret_cast<const Run*>(a.codes + source * ROW_WORDS)[run];
      scales[i] = a.scales[source * BLOCKS + run * RUN / BLOCK];
    }
  EACH (i, OWN)
    if (const u32 row = index(i) / RUNS, run = index(i) % RUNS; row < a.rows) {
      T* to = a.out + i64(row) * COLUMNS + run * RUN;
      Vector<T, RUN> weights;
      EACH (e, RUN) weights[e] = narrow(level(codes[i][e / WORD_CODES], e % WORD_CODES) * widen(scales[i]));
      if (COLUMNS % RUN == 0)
        EACH (piece, sizeof weights / 16)
          reinterpret_cast<Words<4>*>(to)[piece] = reinterpret_cast<const Words<4>*>(&weights)[piece];
      else
        EACH (e, RUN)
          if (run * RUN + e < COLUMNS) to[e] = weights[e];
    }
}
