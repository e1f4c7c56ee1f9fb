// Rows of a quantised weight as T, or unrounded if WIDE: for cuBLAS, or those that `ids` names, for an
// embedding.
#include "dense/codes.cuh"

#if WIDE
using Out = float;
#else
using Out = T;
#endif

struct Args {
  const u32* codes;  // (weight rows, ROW_WORDS)
  const T* scales;   // (weight rows, BLOCKS)
  const i64* ids;    // (rows), each within the weight; or null, for the rows from `first`
  Out* out;          // (rows, COLUMNS)
  i64 first, rows;
};

// A thread takes a run of eight columns in OWN rows, and has all their loads in flight at once.
constexpr int RUN = 8, RUNS = CEIL_DIV(COLUMNS, RUN), PIECE = 16 / sizeof(Out);
using Run = Words<RUN / WORD_CODES>;

// Word i of a run's weights, which is one float or two 16-bit elements.
DEVICE u32 weight_word(const Run& codes, T scale, int i) {
#if !WIDE && HAS_MMA
  constexpr int PAIRS = WORD_CODES / 2;
  const u32 word = codes[i / PAIRS], both = choose_bytes(scale, 0, 0x1010), e = 2 * i % PAIRS;
  const u32 pair = choose_bytes(weight_pair(word, e, both), weight_pair(word, e + 1, both),
                                2 * i % WORD_CODES < PAIRS ? 0x5410 : 0x7632);
  return GAIN == 1 ? pair : multiply_packed(pair, pack(GAIN, GAIN));
#else
  const auto weight = [&](int e) { return level(codes[e / WORD_CODES], e % WORD_CODES) * widen(scale); };
  if (WIDE) return as_bits(weight(i));
  return u32(narrow(weight(2 * i))) | u32(narrow(weight(2 * i + 1))) << 16;
#endif
}

KERNEL(THREADS, 4) ENTRY(const Args a) {
  allow_next_launch();
  const u32 index = block_index() * THREADS + thread_index(), run = index % RUNS;
  const int first = index / RUNS * OWN, count = int(a.rows) - first;
  if (count <= 0) return;
  Run codes[OWN];
  T scales[OWN];
  EACH (i, OWN) {
    const int row = first + smaller(i, count - 1);
    const u64 source = u32(a.ids ? a.ids[row] : a.first + row);
    codes[i] = reinterpret_cast<const Run*>(a.codes + source * ROW_WORDS)[run];
    scales[i] = a.scales[source * BLOCKS + run * RUN / BLOCK];
  }
  await_previous_launch();
  EACH (i, OWN) {
    if (i >= count) return;
    Out* to = a.out + i64(first) * COLUMNS + run * RUN + i * COLUMNS;
    EACH (piece, RUN / PIECE) {
      Words<4> words;
      EACH (w, 4) words[w] = weight_word(codes[i], scales[i], 4 * piece + w);
      if (COLUMNS % RUN == 0)
        reinterpret_cast<Words<4>*>(to)[piece] = words;
      else
        EACH (e, PIECE)
          if (const int at = piece * PIECE + e; run * RUN + at < COLUMNS)
            to[at] = WIDE ? Out(as_float(words[e % 4])) : Out(u16(words[e / 2] >> e % 2 * 16));
    }
  }
}
