// Many 16-bit tokens times a quantised (rows, COLUMNS) weight, on tensor cores: by wgmma, or else by mma.
//
// A block takes ROWS rows, TOKENS tokens and one of `splits` ranges of columns. These pass through a ring of
// stages in shared memory, DEPTH columns each. A warp turns the codes of 16 rows into the left operand in its
// registers, while the product before is still running. The tokens are the right operand.
#include "dense/codes.cuh"
#include "dense/matmul.cuh"

static_assert(DTYPE != F32 && COLUMNS % 8 == 0 && DEPTH % 64 == 0 && TOKENS % 16 == 0);
constexpr int ROWS = 16 * WARPS, DEPTHS = CEIL_DIV(COLUMNS, DEPTH), STEPS = DEPTH / 16;
constexpr int WIDTH = TOKENS < 64 ? TOKENS : 64;  // the tokens of one product
using Sums = float[TOKENS / WIDTH][WIDTH / 8][4];

DEVICE int own_row(int i) { return 16 * warp_index() + 8 * i + lane_index() / 4; }

// DEPTH columns, in pieces of 16 bytes. A weight takes SIZE bits.
template <int SIZE>
struct alignas(1024) Stage {
  static constexpr int PIECES = DEPTH * SIZE / 128;
  Words<4> x[DEPTH / 64][TOKENS][8];                     // swizzled, as wgmma reads it
  Words<4> weights[PIECES][ROWS + CEIL_DIV(8, PIECES)];  // padded, so that a row spreads over the banks
};

// The part of the problem that a block takes. Past the last row or token, it reads the last again.
struct Tile {
  int row, rows, token, tokens, depth, depths;  // the first of each, and how many there are from there
  int split, output;                            // `output` is the first row's place among the outputs
};

// Calls copy(line, piece) for this thread's share of LINES lines of PIECES pieces.
template <int LINES, int PIECES>
DEVICE void share_out(auto copy) {
  EACH (i, CEIL_DIV(LINES * PIECES, THREADS))
    if (const int line = thread_index() / PIECES + i * (THREADS / PIECES);
        LINES * PIECES % THREADS == 0 || line < LINES)
      copy(line, thread_index() % PIECES);
}

template <int SIZE>
DEVICE void copy_weights(Stage<SIZE>& stage, const Args& a, const Tile& tile, int depth) {
  constexpr int PIECES = Stage<SIZE>::PIECES, ROW_PIECES = SIZE == 16 ? COLUMNS / 8 : ROW_WORDS / 4;
  const void* matrix = SIZE == 16 ? static_cast<const void*>(a.weight) : a.codes;
  const auto* from = static_cast<const Words<4>*>(matrix) + i64(tile.row) * ROW_PIECES;
  share_out<ROWS, PIECES>([&](int row, int piece) {
    const int at = depth * PIECES + piece;
    copy_async(&stage.weights[piece][row], from + smaller(row, tile.rows - 1) * ROW_PIECES +
                                               (COLUMNS % DEPTH ? smaller(at, ROW_PIECES - 1) : at));
  });
}

// Columns past the last are zero.
DEVICE void copy_tokens(auto& stage, const Args& a, const Tile& tile, int depth) {
  const T* from = a.input + i64(tile.token) * COLUMNS;
  share_out<TOKENS, DEPTH / 8>([&](int token, int piece) {
    Words<4>& to = stage.x[piece / 8][token][(piece ^ token) % 8];
    if (const int column = depth * DEPTH + 8 * piece; COLUMNS % DEPTH == 0 || column < COLUMNS)
      copy_async(&to, from + smaller(token, tile.tokens - 1) * COLUMNS + column);
    else
      to = {};
  });
}

// The scales of a lane's two rows in one stage.
struct Scales {
  static constexpr int COUNT = CEIL_DIV(DEPTH, BLOCK);
  u32 of[2][COUNT];

  DEVICE void load(const Args& a, const Tile& tile, int depth) {
    EACH (i, 2) {
      const T* from = a.scales + i64(tile.row + smaller(own_row(i), tile.rows - 1)) * BLOCKS;
      EACH (b, COUNT) of[i][b] = from[smaller(u32(depth) * DEPTH / BLOCK + b, BLOCKS - 1)];
    }
  }
};

// This lane's two weights, of row i, among the eight columns that make up `run` of the stage.
template <int SIZE>
DEVICE u32 own_pair(const Stage<SIZE>& stage, const Scales& scales, int i, int run) {
  const u32 lane = lane_index() % 4;
  if (SIZE == 16) return stage.weights[run * SIZE / 16][own_row(i)][lane];
  const Words<4> piece = stage.weights[run * SIZE / 16][own_row(i)];
  const u32 codes = SIZE == 4
                        ? choose_bytes(piece[run % 4], piece[run % 4] >> 4, 0x400 + 0x101 * lane)
                        : choose_bytes(piece[run % 2 * 2], piece[run % 2 * 2 + 1], 0x100 + 0x202 * lane);
  return weight_pair(codes, 0, choose_bytes(scales.of[i][8 * run / BLOCK], 0, 0x1010));
}

DEVICE void pin_all(Sums& sums) {
  EACH (p, TOKENS / WIDTH)
    EACH (j, WIDTH / 8)
      EACH (e, 4) pin(sums[p][j][e]);
}

// Adds half a stage's products. With wgmma they are still running on return, and those before have ended.
DEVICE void multiply(Sums& sums, u32 (&left)[STEPS / 2][4], const auto& stage, int half) {
#if WGMMA
  EACH (k, STEPS / 2)
    EACH (e, 4) pin(left[k][e]);
  wgmma_fence();
#endif
  EACH (k, STEPS / 2)
    EACH (p, TOKENS / WIDTH) {
      const int step = half * STEPS / 2 + k;
      const auto* x = &stage.x[step / 4][p * WIDTH];
#if WGMMA
      wgmma<false, 128>(sums[p], left[k], &x[0][step % 4 * 2], true);
#else
      const u32 token = lane_index() / 16 * 8 + lane_index() % 8, piece = step % 4 * 2 + lane_index() / 8 % 2;
      EACH (j, WIDTH / 16) {
        u32 right[4];
        load_matrices<false>(right, x + 16 * j, 128 * token + 16 * (piece ^ token % 8));
        mma(sums[p][2 * j], left[k], right[0], right[1]);
        mma(sums[p][2 * j + 1], left[k], right[2], right[3]);
      }
#endif
    }
#if WGMMA
  wgmma_commit();
  wgmma_wait<1>();
#endif
}

// The sums are transposed through shared memory, so that a thread stores RUN adjacent outputs.
DEVICE void store(const Args& a, const Tile& tile, const Sums& sums, float gain) {
  auto& by_token = shared<float[TOKENS][ROWS + 4]>();
  sync_block();
  EACH (j, TOKENS / 8)
    EACH (e, 4)
      by_token[8 * j + lane_index() % 4 * 2 + e % 2][own_row(e / 2)] =
          gain * sums[j / (WIDTH / 8)][j % (WIDTH / 8)][e];
  sync_block();
  const int row = thread_index() % (ROWS / RUN) * RUN, tokens = smaller(TOKENS, tile.tokens);
  if (row >= tile.rows) return;
  const i64 first = (tile.split * a.tokens + tile.token) * a.rows + tile.output + row;
#pragma unroll 4
  for (int token = thread_index() / (ROWS / RUN); token < tokens; token += 2 * RUN) {
    const auto run = *reinterpret_cast<const Floats<RUN>*>(&by_token[token][row]);
    if (const i64 at = first + token * a.rows; a.splits > 1)
      *reinterpret_cast<Floats<RUN>*>(a.partial + at) = run;
    else
      store_sums(a, at, run);
  }
}

template <int SIZE>
DEVICE void run(const Args& a, const Tile& tile) {
  // Another warp may still be multiplying by the stage before this one, so copies go two stages back.
  constexpr int STAGES = SHARED_BYTES / sizeof(Stage<SIZE>), AHEAD = STAGES - 2;
  static_assert(AHEAD > 0);
  auto& stages = shared<Stage<SIZE>[STAGES]>();
  Scales scales, next_scales = {};
  for (int i = 0; i < AHEAD && i < tile.depths; ++i) copy_weights(stages[i], a, tile, tile.depth + i);
  if (SIZE < 16) next_scales.load(a, tile, tile.depth);
  await_previous_launch();
#pragma unroll 1
  for (int i = 0; i < AHEAD; ++i) {
    if (i < tile.depths) copy_tokens(stages[i], a, tile, tile.depth + i);
    commit_copies();
  }

  Sums sums = {};
  pin_all(sums);
#pragma unroll 1
  for (int i = 0, now = 0; i < tile.depths; ++i, now = now + 1 == STAGES ? 0 : now + 1) {
    await_batches<AHEAD - 1>();
#if WGMMA
    wgmma_publish();
#endif
    sync_block();
    scales = next_scales;
    if (SIZE < 16) next_scales.load(a, tile, tile.depth + i + 1);
    if (i + AHEAD < tile.depths) {
      auto& later = stages[now < 2 ? now + AHEAD : now - 2];
      copy_weights(later, a, tile, tile.depth + i + AHEAD);
      copy_tokens(later, a, tile, tile.depth + i + AHEAD);
    }
    commit_copies();
    EACH (half, 2) {
      u32 left[STEPS / 2][4];
      EACH (k, STEPS / 2)
        EACH (e, 4) left[k][e] = own_pair(stages[now], scales, e % 2, half * STEPS + 2 * k + e / 2);
      multiply(sums, left, stages[now], half);
    }
  }
#if WGMMA
  wgmma_wait();
#endif
  pin_all(sums);
  store(a, tile, sums, SIZE < 16 ? GAIN : 1);
}

// Neighbouring blocks take the same rows, so that all but one find them in the cache. The tail comes first.
KERNEL(THREADS, RESIDENT) ENTRY(const Args a) {
  allow_next_launch();
  const u32 groups = CEIL_DIV(u32(a.tokens), TOKENS), splits = a.splits, group = block_index() % groups;
  const u32 split = block_index() / groups % splits, band = block_index() / groups / splits;
  const int coded = a.rows - a.tail_rows, tail_bands = CEIL_DIV(int(a.tail_rows), ROWS);
  Tile tile;
  tile.token = group * TOKENS, tile.tokens = a.tokens - tile.token, tile.split = split;
  tile.depth = split * DEPTHS / splits, tile.depths = (split + 1) * DEPTHS / splits - tile.depth;
  if constexpr (HAS_TAIL)
    if (int(band) < tail_bands) {
      tile.row = band * ROWS, tile.rows = a.tail_rows - tile.row, tile.output = coded + tile.row;
      if (group + split + thread_index() == 0)
        prefetch(a.weight + i64(tile.row) * COLUMNS, smaller(ROWS, tile.rows) * (2ll * COLUMNS));
      return run<HAS_TAIL ? 16 : BITS>(a, tile);
    }
  tile.output = tile.row = (band - tail_bands) * ROWS, tile.rows = coded - tile.row;
  if (group + split + thread_index() == 0) {
    const i64 rows = smaller(ROWS, tile.rows);
    prefetch(a.scales + i64(tile.row) * BLOCKS, rows * BLOCKS * 2);
    if (a.prefetches) prefetch(a.codes + i64(tile.row) * ROW_WORDS, rows * ROW_WORDS * 4);
  }
  run<BITS>(a, tile);
}
