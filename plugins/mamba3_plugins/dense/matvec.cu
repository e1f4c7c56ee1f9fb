// A few tokens times a (rows, COLUMNS) weight, with the work before and after it folded in.
//
// Their time is launches and weight reads. So a block has its rows of the weight on their way into registers
// before it waits for the launch that makes its input. It takes ROW_TILES tiles of 8 rows in each of ROUNDS.
// Each warp takes a range of columns in all of them, four lanes to a row, which is how a tensor core wants
// its right operand.
#include "dense/dense.cuh"

struct Args {
  const T *weight, *input;
  const float *norm_weight, *norm_bias;  // (COLUMNS); the bias is for LayerNorm only
  float *residual, *logits;
  T* out;
  i64 rows;
  i64 tokens;  // at most TOKENS
};

// Values of KIND. Those before ADD read the normed residual.
#define PROJECT 0  // out = W x
#define GATE 1     // out = value * SiLU(gate); the weight has the gates' rows after the values'
#define LOGITS 2   // logits = W x
#define ADD 3      // residual += W input
#define LINEAR 4   // out = W input

static_assert(PIECE > 1 && (KIND != ADD || ROUNDS == 1) && TOKENS <= 8 && (KIND != GATE || ROW_TILES == 2));
constexpr int PIECES = COLUMNS / PIECE, OWN_PIECES = CEIL_DIV(PIECES, 32);
constexpr int OUTPUTS = KIND == GATE ? 8 : 8 * ROW_TILES;  // of a block, for each token
constexpr int AT_ONCE = TOKENS < 4 ? TOKENS : 4;           // tokens to norm, for which there are registers

struct Shared {
  Words<4> x[TOKENS][CEIL_DIV(PIECES, 8) * 8 + 4];  // padded, so that two tokens use different banks
  float sums[TOKENS][8 * ROW_TILES][WARPS];
  float scratch[2 * TOKENS][WARPS];
};

DEVICE int own_piece(int i) { return (warp_index() * OWN_PIECES + i) * 4 + lane_index() % 4; }
DEVICE bool has_piece(int i) { return PIECES % (4 * WARPS) == 0 || own_piece(i) < PIECES; }

// Each warp's share of the products, into `sums`.
DEVICE void multiply(Shared& s, const Words<4> (&weights)[ROW_TILES][OWN_PIECES]) {
  const int lane = lane_index();
#if DTYPE != F32 && HAS_MMA
  // Tokens are the left operand's rows. The order of the columns is free, as long as both operands share it.
  float sums[ROW_TILES][2][4] = {};
  EACH (i, OWN_PIECES) {
    const Words<4> x = has_piece(i) ? s.x[lane / 4 % TOKENS][own_piece(i)] : Words<4>{};
    EACH (tile, ROW_TILES)
      EACH (half, 2)
        mma(sums[tile][half], {x[2 * half], 0, x[2 * half + 1], 0}, weights[tile][i][2 * half],
            weights[tile][i][2 * half + 1]);
  }
  if (lane / 4 < TOKENS)
    EACH (tile, ROW_TILES)
      EACH (e, 2)
        s.sums[lane / 4][8 * tile + lane % 4 * 2 + e][warp_index()] = sums[tile][0][e] + sums[tile][1][e];
#else
  const auto element = [](const Words<4>& words, int e) {
    return DTYPE == F32 ? as_float(words[e % 4]) : e % 2 ? high(words[e / 2]) : low(words[e / 2]);
  };
  for (int token = 0; token < TOKENS; ++token) {
    float sums[ROW_TILES] = {};
    EACH (i, OWN_PIECES) {
      const Words<4> x = has_piece(i) ? s.x[token][own_piece(i)] : Words<4>{};
      EACH (tile, ROW_TILES)
        EACH (e, PIECE) sums[tile] = fmaf(element(weights[tile][i], e), element(x, e), sums[tile]);
    }
    EACH (tile, ROW_TILES)
      if (const float sum = lane_sum<4>(sums[tile]); lane % 4 == 0)
        s.sums[token][8 * tile + lane / 4][warp_index()] = sum;
  }
#endif
}

KERNEL(THREADS, 2) ENTRY(const Args a) {
  allow_next_launch();
  Shared& s = shared<Shared>();
  Words<4> weights[ROW_TILES][OWN_PIECES] = {};
  const auto fetch = [&](i64 first) {
    EACH (tile, ROW_TILES) {
      const i64 row = first + (KIND == GATE ? 0 : 8 * tile) + lane_index() / 4;
      const T* from = a.weight + (KIND == GATE ? row + tile * a.rows : row) * COLUMNS;
      if (row < a.rows)
        EACH (i, OWN_PIECES)
          if (has_piece(i)) weights[tile][i] = load_once(from + own_piece(i) * PIECE);
    }
  };
  i64 first = i64(block_index()) * ROUNDS * OUTPUTS;
  fetch(first);

  // In the end a thread has at most one output. Spare tokens repeat the last.
  const int token = thread_index() / OUTPUTS, row = thread_index() % OUTPUTS;
  const auto writes = [&] { return token < a.tokens && first + row < a.rows; };
  const auto start_of = [&](int t) { return (TOKENS > 2 ? smaller(t, a.tokens - 1) : t) * COLUMNS; };
  float before = 0;
  if (KIND >= ADD) {
    await_previous_launch();
    EACH (t, TOKENS)
      EACH (i, CEIL_DIV(PIECES, THREADS))
        if (own_run(i) < PIECES) copy_async(&s.x[t][own_run(i)], a.input + start_of(t) + own_run(i) * PIECE);
    if (KIND == ADD && writes()) before = a.residual[token * a.rows + first + row];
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
    multiply(s, weights);
    if (round + 1 < ROUNDS) fetch(first + OUTPUTS);
    sync_block();
    if (!writes()) continue;
    float sum = 0, gate = 0;
    EACH (w, WARPS)
      sum += s.sums[token][row][w], gate += KIND == GATE ? s.sums[token][(8 + row) % (8 * ROW_TILES)][w] : 0;
    const i64 at = token * a.rows + first + row;
    if (KIND == PROJECT || KIND == LINEAR) a.out[at] = narrow(sum);
    if (KIND == GATE) a.out[at] = narrow(sum * silu(gate));
    if (KIND == LOGITS) a.logits[at] = sum;
    if (KIND == ADD) a.residual[at] = before + sum;
  }
}
