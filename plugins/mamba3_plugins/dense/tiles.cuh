// The rows of a weight that a block of matvec.cu holds in registers, in tiles of 8, and their products.
//
// Each warp takes a range of columns in all tiles, four lanes to a row, which is how a tensor core wants its
// operands. The order of the columns is free, as long as the weights and the tokens share it.
#pragma once
#include "dense/dense.cuh"

#ifndef BITS
#define BITS 0  // the weight is not quantised
#endif

struct Args {
  const T *weight, *input;
  const float *norm_weight, *norm_bias;  // (COLUMNS); the bias is for LayerNorm only
  float *residual, *logits;
  T* out;
  i64 rows;
  i64 tokens;  // at most TOKENS, but for LINEAR on a quantised weight

  // Of a quantised weight. Its last `tail_rows` rows are not quantised, and are in `weight`.
  const u32* codes;
  const T* scales;
  i64 tail_rows;
  i64 accumulate;  // whether LINEAR adds to `out`. If `logits` is set, it writes there instead
};

// Values of KIND. Those before ADD read the normed residual.
#define PROJECT 0  // out = W x
#define GATE 1     // out = value * SiLU(gate); the weight has the gates' rows after the values'
#define LOGITS 2   // logits = W x
#define ADD 3      // residual += W input
#define LINEAR 4   // out = W input

constexpr int PIECES = COLUMNS / PIECE;

struct Shared {
  Words<4> x[TOKENS][CEIL_DIV(PIECES, 8) * 8 + 4];  // padded, so that two tokens use different banks
  float sums[TOKENS][8 * ROW_TILES][WARPS];         // each warp's share of the products
  float scratch[2 * TOKENS][WARPS];
};

// This lane's row of a tile, among the outputs. With GATE, each odd tile has the gates of the one before it.
DEVICE i64 own_row(i64 first, int tile) {
  return first + 8 * (KIND == GATE ? tile / 2 : tile) + lane_index() / 4;
}
DEVICE i64 weight_row(i64 row, int tile, i64 rows) { return KIND == GATE ? row + tile % 2 * rows : row; }

DEVICE float element(const Words<4>& words, int e) {
  return DTYPE == F32 ? as_float(words[e % 4]) : e % 2 ? high(words[e / 2]) : low(words[e / 2]);
}

// Rows that are stored as T.
template <int COUNT>
struct PlainTiles {
  static constexpr int TILES = COUNT, OWN_PIECES = CEIL_DIV(PIECES, 32);
  using Weights = Words<4>[TILES][OWN_PIECES];

  // How many there are, and the first one's place among the outputs.
  static DEVICE i64 rows(const Args& a) { return BITS ? a.tail_rows : a.rows; }
  static DEVICE i64 offset(const Args& a) { return a.rows - rows(a); }

  static DEVICE int own_piece(int i) { return (warp_index() * OWN_PIECES + i) * 4 + lane_index() % 4; }
  static DEVICE bool has_piece(int i) { return PIECES % (4 * WARPS) == 0 || own_piece(i) < PIECES; }

  static DEVICE void fetch(Weights& weights, const Args& a, i64 first) {
    EACH (tile, TILES) {
      const i64 row = own_row(first, tile);
      const T* from = a.weight + weight_row(row, tile, a.rows) * COLUMNS;
      if (row < rows(a))
        EACH (i, OWN_PIECES)
          if (has_piece(i)) weights[tile][i] = load_once(from + own_piece(i) * PIECE);
    }
  }

  static DEVICE void multiply(Shared& s, const Weights& weights, const Args&, i64) {
    const int lane = lane_index();
#if DTYPE != F32 && HAS_MMA
    // Tokens are the left operand's rows.
    float sums[TILES][2][4] = {};
    EACH (i, OWN_PIECES) {
      const Words<4> x = has_piece(i) ? s.x[lane / 4 % TOKENS][own_piece(i)] : Words<4>{};
      EACH (tile, TILES)
        EACH (half, 2)
          mma(sums[tile][half], {x[2 * half], 0, x[2 * half + 1], 0}, weights[tile][i][2 * half],
              weights[tile][i][2 * half + 1]);
    }
    if (lane / 4 < TOKENS)
      EACH (tile, TILES)
        EACH (e, 2)
          s.sums[lane / 4][8 * tile + lane % 4 * 2 + e][warp_index()] = sums[tile][0][e] + sums[tile][1][e];
#else
    for (int token = 0; token < TOKENS; ++token) {
      float sums[TILES] = {};
      EACH (i, OWN_PIECES) {
        const Words<4> x = has_piece(i) ? s.x[token][own_piece(i)] : Words<4>{};
        EACH (tile, TILES)
          EACH (e, PIECE) sums[tile] = fmaf(element(weights[tile][i], e), element(x, e), sums[tile]);
      }
      EACH (tile, TILES)
        if (const float sum = lane_sum<4>(sums[tile]); lane % 4 == 0)
          s.sums[token][8 * tile + lane / 4][warp_index()] = sum;
    }
#endif
  }
};

#if BITS
#include "dense/codes.cuh"

// Quantised rows. Those that are too long for the registers are taken in SPANS parts, one after another.
struct QuantizedTiles {
  static constexpr int TILES = ROW_TILES, CODE_PIECES = CEIL_DIV(COLUMNS, PIECE_CODES);
  static constexpr int OWN_PIECES = CEIL_DIV(CODE_PIECES, 32 * SPANS);
  struct Weights {
    Words<4> codes[TILES][OWN_PIECES];
    T scales[TILES][OWN_PIECES];
  };

  static DEVICE i64 rows(const Args& a) { return a.rows - a.tail_rows; }
  static DEVICE i64 offset(const Args&) { return 0; }

  static DEVICE int own_piece(int span, int i) {
    return ((span * WARPS + warp_index()) * OWN_PIECES + i) * 4 + lane_index() % 4;
  }
  static constexpr bool WHOLE = 32 * SPANS * OWN_PIECES * PIECE_CODES == COLUMNS;
  // Whether a lane's pieces and their scales lie at fixed distances, so that its loads share their addresses.
  static constexpr int BLOCK_PIECES = BLOCK / PIECE_CODES;
  static constexpr bool REGULAR = WHOLE && 4 * OWN_PIECES % BLOCK_PIECES == 0 && 32 % BLOCK_PIECES == 0;

  // Past the last row or piece, a lane reads the last again. Nobody wants that row, and those tokens are
  // zero.
  static DEVICE void fetch(Weights& w, const Args& a, i64 first, int span = 0) {
    EACH (tile, TILES) {
      const i64 row = weight_row(smaller(own_row(first, tile), rows(a) - 1), tile, a.rows);
      EACH (i, OWN_PIECES) {
        const u32 piece = REGULAR ? own_piece(span, 0) : smaller(own_piece(span, i), CODE_PIECES - 1);
        const int further = REGULAR ? 4 * i : 0;
        w.codes[tile][i] = load_once(a.codes + row * ROW_WORDS + 4 * piece + 4 * further);
        w.scales[tile][i] = (a.scales + row * BLOCKS + piece / BLOCK_PIECES)[further / BLOCK_PIECES];
      }
    }
  }

  // Part `part` of the token's columns that go with one piece of codes.
  static DEVICE Words<4> columns(const Shared& s, int token, int piece, int part) {
    const int at = piece * (PIECE_CODES / PIECE) + part;
    return WHOLE || at < PIECES ? s.x[token][at] : Words<4>{};
  }

#if DTYPE != F32 && HAS_MMA
  // Two tiles are the left operand's rows, and tokens the right one's columns, which halves the products.
  using Sums = float[TILES / 2][4];

  static DEVICE void add_piece(Sums& sums, const Shared& s, const Weights& w, int piece, int i) {
    EACH (part, PIECE_CODES / PIECE) {
      const Words<4> x = columns(s, lane_index() / 4 % TOKENS, piece, part);
      EACH (half, 2) {  // the tokens' columns are paired as weight_pair() pairs the codes
        const u32 near = x[BITS == 4 ? half : 2 * half], far = x[BITS == 4 ? half + 2 : 2 * half + 1];
        const int word = BITS == 4 ? part : 2 * part + half, e = BITS == 4 ? 2 * half : 0;
        const auto pair = [&](int tile, int next) {
          return weight_pair(w.codes[tile][i][word], e + next, choose_bytes(w.scales[tile][i], 0, 0x1010));
        };
        EACH (t, TILES / 2)
          mma(sums[t], {pair(2 * t, 0), pair(2 * t + 1, 0), pair(2 * t, 1), pair(2 * t + 1, 1)},
              choose_bytes(near, far, 0x5410), choose_bytes(near, far, 0x7632));
      }
    }
  }

  static DEVICE void store(Shared& s, const Sums& sums) {
    EACH (e, 2)
      if (const int token = lane_index() % 4 * 2 + e; token < TOKENS)
        EACH (tile, TILES)
          s.sums[token][8 * tile + lane_index() / 4][warp_index()] = GAIN * sums[tile / 2][tile % 2 * 2 + e];
  }
#else
  using Sums = float[TOKENS][TILES];

  static DEVICE void add_piece(Sums& sums, const Shared& s, const Weights& w, int piece, int i) {
    EACH (part, PIECE_CODES / PIECE) {
      float weights[TILES][PIECE];
      EACH (tile, TILES)
        EACH (e, PIECE) {
          const int code = part * PIECE + e;
          weights[tile][e] =
              level(w.codes[tile][i][code / WORD_CODES], code % WORD_CODES) * widen(w.scales[tile][i]);
        }
      EACH (token, TOKENS) {
        const Words<4> x = columns(s, token, piece, part);
        EACH (tile, TILES)
          EACH (e, PIECE) sums[token][tile] = fmaf(weights[tile][e], element(x, e), sums[token][tile]);
      }
    }
  }

  static DEVICE void store(Shared& s, const Sums& sums) {
    EACH (token, TOKENS)
      EACH (tile, TILES)
        if (const float sum = lane_sum<4>(sums[token][tile]); lane_index() % 4 == 0)
          s.sums[token][8 * tile + lane_index() / 4][warp_index()] = sum;
  }
#endif

  static DEVICE void multiply(Shared& s, Weights& w, const Args& a, i64 first) {
    Sums sums = {};
#pragma unroll 1
    for (int span = 0; span < SPANS; ++span) {
      if (span) fetch(w, a, first, span);
      EACH (i, OWN_PIECES) add_piece(sums, s, w, own_piece(span, i), i);
    }
    store(s, sums);
  }
};
#endif
