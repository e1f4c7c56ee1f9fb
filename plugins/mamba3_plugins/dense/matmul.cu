// Many 16-bit tokens times a quantised (rows, COLUMNS) weight, on tensor cores: by wgmma, or else by mma.
//
// A block takes ROWS rows, TOKENS tokens and a range of columns. Its last COPIERS threads copy these into a
// ring of stages in shared memory, DEPTH columns each. Each other warp turns the codes of 16 rows into the
// left operand in its registers, while the product before is still running. The tokens are the right operand.
#include "dense/codes.cuh"
#include "dense/matmul.cuh"

static_assert(DTYPE != F32 && COLUMNS % 8 == 0 && (DEPTH == 64 || DEPTH == 128) && COPIERS == 128);
constexpr int ROWS = (THREADS - COPIERS) / 2;
constexpr int DEPTHS = CEIL_DIV(COLUMNS, DEPTH), STEPS = DEPTH / 16, SCALES = CEIL_DIV(DEPTH, BLOCK);
constexpr int WIDTH = TOKENS % 64 ? TOKENS : TOKENS % 128 ? 64 : 128;  // the tokens of one product
using Sums = float[TOKENS / WIDTH][WIDTH / 8][4];

// A lane has two adjacent rows, so that it can store their sums together.
DEVICE int own_row(int i) { return 16 * warp_index() + lane_index() / 4 * 2 + i; }

// DEPTH columns, in pieces of 16 bytes. A weight takes SIZE bits.
template <int SIZE>
struct alignas(1024) Stage {
  static constexpr int PIECES = DEPTH * SIZE / 128;
  Words<4> x[DEPTH / 64][TOKENS][8];  // swizzled, as wgmma reads it
  Words<4> weights[ROWS * PIECES];
  Vector<T, 2> scales[SCALES][SIZE < 16 ? ROWS : 1];  // each with its neighbour in an aligned word
  Gate filled, emptied;

  // Where a piece is in `weights`. It is swizzled, so that the rows that a warp reads at once share no bank.
  // Padding would do that too, but copies that are scattered over shared memory are far slower.
  static DEVICE u32 place(u32 row, u32 piece) {
    return (row * PIECES + piece) ^ (PIECES > 2 ? row / 2 % 8 : row / 4 % 4);
  }
};

template <int SIZE>
constexpr int STAGES = SHARED_BYTES / sizeof(Stage<SIZE>);

template <int SIZE>
using Ring = Stage<SIZE>[STAGES<SIZE>];

// The part of the problem that a block takes. A stage has zeros past the last row, column or token.
struct Tile {
  int row, rows, token, tokens, depth, depths;  // the first of each, and how many there are from there
  int split, output;                            // `output` is the first row's place among the outputs
};

// A copier's share of some lines of PIECES pieces: the same piece of every STEP-th line from `line` on.
template <u32 PIECES>
struct Share {
  static constexpr int STEP = COPIERS / PIECES;
  const u32 line = thread_index() % COPIERS / PIECES, piece = thread_index() % PIECES;
};

// Where a row's scale is among those of the tile's rows, which start at an even place.
DEVICE u32 scale_index(u32 row, u32 depth, u32 block) {
  const u32 column = depth * DEPTH / BLOCK + block;
  return row * BLOCKS + (COLUMNS % DEPTH ? smaller(column, BLOCKS - 1) : column);
}

DEVICE void copy_scales(auto& stage, const Args& a, const Tile& tile, u32 depth) {
  const Share<SCALES> own;
  const u32 at = scale_index(own.line, depth, own.piece) & ~1;
  const T* from = a.scales + i64(tile.row) * BLOCKS + at;
  const int left = tile.rows - own.line;
  EACH (i, CEIL_DIV(ROWS, own.STEP))
    if (const int row = i * own.STEP; ROWS % own.STEP == 0 || own.line + row < ROWS)
      copy_async_or_zero(&stage.scales[own.piece][own.line] + row, from + row * BLOCKS, row < left);
}

template <int SIZE>
DEVICE void copy_weights(Stage<SIZE>& stage, const Args& a, const Tile& tile, u32 depth) {
  constexpr i64 PIECES = Stage<SIZE>::PIECES, ROW_PIECES = SIZE == 16 ? COLUMNS / 8 : ROW_WORDS / 4;
  const Share<PIECES> own;
  const u32 at = depth * PIECES + own.piece;
  const void* matrix = SIZE == 16 ? static_cast<const void*>(a.weight) : a.codes;
  const auto* from = static_cast<const Words<4>*>(matrix) + (tile.row + own.line) * ROW_PIECES + at;
  const int left = COLUMNS % DEPTH == 0 || at < ROW_PIECES ? tile.rows - own.line : 0;
  EACH (i, ROWS / own.STEP) {
    const int row = i * own.STEP;
    copy_async_or_zero(&stage.weights[stage.place(own.line + row % 16, own.piece)] + row / 16 * 16 * PIECES,
                       from + row * ROW_PIECES, row < left);
  }
  if constexpr (SIZE < 16) copy_scales(stage, a, tile, depth);
}

DEVICE void copy_tokens(auto& stage, const Args& a, const Tile& tile, u32 depth) {
  const Share<DEPTH / 8> own;
  const u32 column = depth * DEPTH + 8 * own.piece;
  const T* from = a.input + i64(tile.token + own.line) * COLUMNS + column;
  const int left = COLUMNS % DEPTH == 0 || column < COLUMNS ? tile.tokens - own.line : 0;
  Words<4>* to = &stage.x[own.piece / 8][own.line][(own.piece ^ own.line) % 8];
  EACH (i, TOKENS / own.STEP) {
    const int token = i * own.STEP;
    copy_async_or_zero(to + 8 * token, from + i64(token) * COLUMNS, token < left);
  }
}

// Calls visit(stage, i, round) for each of the tile's depths.
template <int SIZE>
DEVICE void go_round(const Tile& tile, auto visit) {
#pragma unroll 1
  for (int i = 0, now = 0, round = 0; i < tile.depths; ++i) {
    visit(shared<Ring<SIZE>>()[now], i, round);
    if (++now == STAGES<SIZE>) now = 0, ++round;
  }
}

template <int SIZE>
DEVICE void fill(const Args& a, const Tile& tile) {
#if WGMMA && TOKENS > 128
  release_registers<88>();  // of 168, for the sums of the other warps
#endif
  go_round<SIZE>(tile, [&](Stage<SIZE>& stage, int i, int round) {
    if (round) await_gate(stage.emptied, round - 1);
    copy_weights(stage, a, tile, tile.depth + i);
    if (i == 0) await_previous_launch();
    copy_tokens(stage, a, tile, tile.depth + i);
    arrive_after_copies(stage.filled);
  });
  await_copies();
}

using Scales = u32[2][SCALES];  // of a lane's two rows in one stage, each in both halves of its word

// This lane's two weights, of row i, among the eight columns that make up `run` of the stage.
template <int SIZE>
DEVICE u32 own_pair(const Stage<SIZE>& stage, const Scales& scales, int i, int run) {
  const u32 lane = lane_index() % 4, at = stage.place(own_row(i), run * SIZE / 16);
  if (SIZE == 16) return stage.weights[at][lane];
  const Words<4> piece = stage.weights[at];
  const u32 codes = SIZE == 4
                        ? choose_bytes(piece[run % 4], piece[run % 4] >> 4, 0x400 + 0x101 * lane)
                        : choose_bytes(piece[run % 2 * 2], piece[run % 2 * 2 + 1], 0x100 + 0x202 * lane);
  return weight_pair(codes, 0, scales[i][8 * run / BLOCK]);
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

// Calls visit(offset, run) on each run of this lane's sums, for a matrix whose tokens are `stride` apart.
constexpr int RUN = ALIGNED ? 2 : 1;
DEVICE void each_run(const Tile& tile, Sums& sums, u32 stride, auto visit) {
  const int first = lane_index() % 4 * 2;
  EACH (i, 2 / RUN)
    if (own_row(i) < tile.rows)
      EACH (j, TOKENS / 4)
        if (const int token = j / 2 * 8 + j % 2; token < tile.tokens - first) {
          float* own = &sums[token / WIDTH][token % WIDTH / 8][2 * i + j % 2];
          Floats<RUN> run;
          EACH (e, RUN) run[e] = own[2 * e];
          visit((first + token) * stride + own_row(i), run);
          EACH (e, RUN) own[2 * e] = run[e];
        }
}

DEVICE void store(const Args& a, const Tile& tile, Sums& sums) {
  const bool is_split = tile.output >= a.whole_rows;
  const u32 stride = is_split ? a.rows - a.whole_rows : a.rows;
  const i64 first = (tile.split * a.tokens + tile.token) * stride + tile.output - is_split * a.whole_rows;
  if (float* wide = is_split ? a.partial : a.logits)
    return each_run(tile, sums, stride, [&](u32 at, Floats<RUN>& run) { store_run(wide + first + at, run); });
  // All loads come before any store, or each would wait for the store before it.
  if (a.accumulate)
    each_run(tile, sums, stride, [&](u32 at, Floats<RUN>& run) { add_run(run, a.out + first + at); });
  each_run(tile, sums, stride, [&](u32 at, Floats<RUN>& run) { store_run(a.out + first + at, run); });
}

// A stage is handed back half a stage late, once its last products have ended.
template <int SIZE>
DEVICE void consume(const Args& a, const Tile& tile) {
#if WGMMA && TOKENS > 128
  claim_registers<208>();
#endif
  await_previous_launch();
  Sums sums = {};
  pin_all(sums);
  Gate* before = nullptr;
  go_round<SIZE>(tile, [&](Stage<SIZE>& stage, int i, int round) {
    await_gate(stage.filled, round);
#if WGMMA
    wgmma_publish();
#endif
    Scales scales = {};
    EACH (r, SIZE < 16 ? 2 : 0)
      EACH (b, SCALES) {
        const u32 half = scale_index(own_row(r), tile.depth + i, b) % 2;
        scales[r][b] = choose_bytes(stage.scales[b][own_row(r)][half], 0, 0x1010);
      }
    EACH (half, 2) {
      u32 left[STEPS / 2][4];
      EACH (k, STEPS / 2)
        EACH (e, 4) left[k][e] = own_pair(stage, scales, e % 2, half * STEPS + 2 * k + e / 2);
      multiply(sums, left, stage, half);
      if (half == 0 && i) arrive(*before);
    }
    before = &stage.emptied;
  });
#if WGMMA
  wgmma_wait();
#endif
  pin_all(sums);
  EACH (j, TOKENS / 8)
    EACH (e, 4) sums[j / (WIDTH / 8)][j % (WIDTH / 8)][e] *= SIZE < 16 ? GAIN : 1;
  store(a, tile, sums);
}

template <int SIZE>
DEVICE void run(const Args& a, const Tile& tile) {
  static_assert(STAGES<SIZE> > 1);
  if (thread_index() < STAGES<SIZE>) {
    Stage<SIZE>& stage = shared<Ring<SIZE>>()[thread_index()];
    open_gate(stage.filled, COPIERS);
    open_gate(stage.emptied, THREADS - COPIERS);
  }
  sync_block();
  // The shuffle tells the compiler that a warp's lanes agree.
  if (as_bits(shuffle(as_float(warp_index()), 0)) < ROWS / 16)
    consume<SIZE>(a, tile);
  else
    fill<SIZE>(a, tile);
}

// Neighbouring blocks take the same rows, so that all but one find them in the cache. The bands of rows go
// from the last to the first, so the tail and the others whose columns are split come first.
KERNEL(THREADS, RESIDENT) ENTRY(const Args a) {
  allow_next_launch();
  const int coded = a.rows - a.tail_rows, coded_bands = CEIL_DIV(coded, ROWS);
  const u32 bands = coded_bands + CEIL_DIV(int(a.tail_rows), ROWS), groups = CEIL_DIV(u32(a.tokens), TOKENS);
  const u32 part = block_index() / groups, group = block_index() % groups;
  const u32 split_parts = a.split_bands * a.splits, splits = part < split_parts ? a.splits : 1;
  const int band = bands - 1 - (part < split_parts ? part / splits : part - split_parts + a.split_bands);
  Tile tile;
  tile.token = group * TOKENS, tile.tokens = a.tokens - tile.token, tile.split = part % splits;
  tile.depth = tile.split * DEPTHS / splits, tile.depths = (tile.split + 1) * DEPTHS / splits - tile.depth;
  if constexpr (HAS_TAIL)
    if (band >= coded_bands) {
      tile.row = (band - coded_bands) * ROWS, tile.rows = a.tail_rows - tile.row;
      tile.output = coded + tile.row;
      return run<HAS_TAIL ? 16 : BITS>(a, tile);
    }
  tile.output = tile.row = band * ROWS, tile.rows = coded - tile.row;
  run<BITS>(a, tile);
}
