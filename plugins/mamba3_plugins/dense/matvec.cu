// A few tokens times a (rows, COLUMNS) weight, with the work before and after it folded in.
//
// Their time is launches and weight reads. So a block has its rows of the weight on their way into registers
// before it waits for the launch that makes its input. It takes ROW_TILES tiles of 8 rows in each of ROUNDS.
// The weight is quantised if BITS is set: see codes.cuh.
#include "dense/tiles.cuh"

static_assert(PIECE > 1 && (KIND < ADD || ROUNDS == 1) && TOKENS <= 8 &&
              (KIND != GATE || ROW_TILES % 2 == 0));
constexpr int AT_ONCE = TOKENS < 4 ? TOKENS : 4;  // tokens to norm, for which there are registers

// The work of one block, on the rows of the kind that `Tiles` reads.
template <class Tiles>
DEVICE void run(const Args& a, u32 block) {
  constexpr int OUTPUTS = (KIND == GATE ? 4 : 8) * Tiles::TILES;  // of a round, for each token
  Shared& s = shared<Shared>();
  typename Tiles::Weights weights = {};
  const auto fetch = [&](i64 first) { Tiles::fetch(weights, a, first); };
  i64 first = i64(block) * ROUNDS * OUTPUTS;
  fetch(first);

  // In the end a thread has at most one output. Spare tokens repeat the last.
  const int token = thread_index() / OUTPUTS, row = thread_index() % OUTPUTS;
  const auto writes = [&] { return token < a.tokens && first + row < Tiles::rows(a); };
  const auto start_of = [&](int t) { return (TOKENS > 2 ? smaller(t, a.tokens - 1) : t) * COLUMNS; };
  float before = 0;
  if (KIND >= ADD) {
    await_previous_launch();
    EACH (t, TOKENS)
      EACH (i, CEIL_DIV(PIECES, THREADS))
        if (own_run(i) < PIECES) copy_async(&s.x[t][own_run(i)], a.input + start_of(t) + own_run(i) * PIECE);
    if (KIND == ADD && writes()) before = a.residual[token * a.rows + first + row + Tiles::offset(a)];
    if (BITS && KIND == LINEAR && a.accumulate && writes())
      before = widen(a.out[token * a.rows + first + row + Tiles::offset(a)]);
    await_copies();
  } else {
    Spread x[AT_ONCE], norm_weight;
    norm_weight.load(a.norm_weight);
    await_previous_launch();
    EACH (group, TOKENS / AT_ONCE) {
      EACH (t, AT_ONCE) x[t].load(a.residual + start_of(group * AT_ONCE + t));
      normalise(reinterpret_cast<T*>(s.x[group * AT_ONCE]), sizeof(s.x[0]) / sizeof(T), x, norm_weight,
                a.norm_bias, s.scratch + 2 * group * AT_ONCE);
    }
  }
  sync_block();

#pragma unroll 1
  for (int round = 0; round < ROUNDS; ++round, first += OUTPUTS) {
    if (round) sync_block();
    Tiles::multiply(s, weights, a, first);
    if (round + 1 < ROUNDS) fetch(first + OUTPUTS);
    sync_block();
    if (!writes()) continue;
    const int place = KIND == GATE ? row + row / 8 * 8 : row;
    float sum = 0, gate = 0;
    EACH (w, WARPS) sum += s.sums[token][place][w], gate += KIND == GATE ? s.sums[token][place + 8][w] : 0;
    const i64 at = token * a.rows + first + row + Tiles::offset(a);
    if (BITS && KIND == LINEAR && a.logits) {
      a.logits[at] = sum;
      continue;
    }
    if (BITS && KIND == LINEAR) sum += before;
    if (KIND == PROJECT || KIND == LINEAR) a.out[at] = narrow(sum);
    if (KIND == GATE) a.out[at] = narrow(sum * silu(gate));
    if (KIND == LOGITS) a.logits[at] = sum;
    if (KIND == ADD) a.residual[at] = before + sum;
  }
}

#if BITS
// Neighbouring blocks take the same rows for each TOKENS tokens, so that all but one find them in the cache.
KERNEL(THREADS, RESIDENT) ENTRY(Args a) {
  allow_next_launch();
  u32 block = block_index();
  if (KIND == LINEAR && TOKENS > 2) {
    const u32 groups = CEIL_DIV(u32(a.tokens), TOKENS), skipped = block % groups * TOKENS;
    block /= groups, a.tokens = smaller(TOKENS, a.tokens - skipped), a.input += skipped * COLUMNS;
    a.out += skipped * a.rows, a.logits += a.logits ? skipped * a.rows : 0;
  }
  if constexpr (HAS_TAIL) {
    static_assert(!HAS_TAIL || (KIND != GATE && ROUNDS == 1));
    const u32 tail_blocks = CEIL_DIV(u32(a.tail_rows), 8);
    if (block < tail_blocks) return run<PlainTiles<1>>(a, block);
    block -= tail_blocks;
  }
  run<QuantizedTiles>(a, block);
}
#else
KERNEL(THREADS, 2) ENTRY(const Args a) {
  allow_next_launch();
  run<PlainTiles<ROW_TILES>>(a, block_index());
}
#endif
