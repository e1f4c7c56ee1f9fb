// Products of matrices of 64 rows by a group of four warps: by wgmma on Hopper, and by mma elsewhere.
//
// Warp w holds rows 16 w to 16 w + 15 of the left operand and of the result in registers. The right operand
// is a panel in shared memory. Between multiply() and finish() the operands and the result are off limits.
// Every other size is 16, 32 or 64.
#pragma once
#include "scan/tensor/numbers.cuh"

// Within the group of four warps.
DEVICE int group_warp() { return warp_index() % 4; }
DEVICE int group_thread() { return thread_index() % 128; }

// Whether this warp holds any rows of a matrix that has only ROWS.
template <int ROWS>
DEVICE bool has_rows() {
  return ROWS == 64 || group_warp() < ROWS / 16;
}

// How a warp shares out its 16 rows for elementwise work. A lane takes one pair of columns in ROWS adjacent
// rows, so a narrower matrix means fewer rows a lane, and no lane is idle.
template <int COLUMNS>
struct Lanes {
  static constexpr int PAIRS = COLUMNS / 2, ROWS = COLUMNS / 4, TOKENS = ROWS / R;
  static DEVICE int pair() { return lane_index() % PAIRS; }
  static DEVICE int row() { return lane_index() / PAIRS * ROWS; }  // the first
  static DEVICE int token() { return lane_index() / PAIRS * TOKENS; }
};

// One 16-bit matrix in shared memory. Its 16-byte pieces are swizzled, so that rows and columns both spread
// over all banks. A plane of 16 rows may be one warp's own.
template <int ROWS, int COLUMNS>
struct alignas(1024) Plane {
  static constexpr u32 PIECES = COLUMNS / 8;  // in a row
  u32 words[ROWS][COLUMNS / 2];

  static DEVICE u32 swizzle(u32 row) { return row / (8 / PIECES) % PIECES; }
  static DEVICE u32 piece_at(u32 row, u32 index) { return row * 2 * COLUMNS + ((index ^ swizzle(row)) << 4); }
  static DEVICE int warp_row() { return 16 * group_warp() % ROWS; }
  DEVICE u32& word(int row, int pair) { return words[row][pair ^ swizzle(row) << 2]; }
  DEVICE u32 word(int row, int pair) const { return words[row][pair ^ swizzle(row) << 2]; }

  // Four of each lane's rows, from its `first`: see Lanes.
  static DEVICE u32 rows_at(int first) {
    const u32 quad = lane_index() % 8, row = quad / PIECES * Lanes<COLUMNS>::ROWS + lane_index() / 8;
    return piece_at(warp_row() + first % 8 + row, quad % PIECES);
  }
  DEVICE void store_rows(int first, const u32 (&pairs)[4]) {
#if WGMMA
    store_matrices(pairs, words[first & 8], rows_at(first));
#else
    EACH (i, 4) word(warp_row() + Lanes<COLUMNS>::row() + first + i, Lanes<COLUMNS>::pair()) = pairs[i];
#endif
  }
  DEVICE void load_rows(int first, u32 (&pairs)[4]) const {
    load_matrices<false>(pairs, words[first & 8], rows_at(first));
  }

  // This lane's part in moving a 16 x 16 block, as matrices that go down it first, or across. In bytes.
  static DEVICE u32 down(int first_row, int block) {
    return piece_at(first_row + lane_index() % 16, lane_index() / 16) ^ 32 * block;
  }
  static DEVICE u32 across(int block) {
    return piece_at(lane_index() / 16 * 8 + lane_index() % 8, lane_index() / 8 % 2) ^ 32 * block;
  }
};

// A right operand: a plane for each part of its numbers.
template <int ROWS, int COLUMNS>
struct Panel {
  Plane<ROWS, COLUMNS> part[PARTS];

  DEVICE Pair pair(int row, int index) const {
    Parts parts;
    EACH (p, PARTS) parts.word[p] = part[p].word(row, index);
    return join(parts);
  }
  DEVICE void store_rows(int first, const Pair (&pairs)[4]) {
    u32 words[PARTS][4];
    EACH (i, 4) {
      const Parts parts = split(pairs[i]);
      EACH (p, PARTS) words[p][i] = parts.word[p];
    }
    EACH (p, PARTS) part[p].store_rows(first, words[p]);
  }
  DEVICE void load_rows(int first, Pair (&pairs)[4]) const {
    u32 words[PARTS][4];
    EACH (p, PARTS) part[p].load_rows(first, words[p]);
    EACH (i, 4) {
      Parts parts;
      EACH (p, PARTS) parts.word[p] = words[p][i];
      pairs[i] = join(parts);
    }
  }
};

// In a Result, at[j][2 * i + e] is row result_row(i) and column 2 * result_pair(j) + e.
DEVICE int result_row(int i) { return group_warp() * 16 + i * 8 + lane_index() / 4; }
DEVICE int result_pair(int j) { return j * 4 + lane_index() % 4; }

template <int COLUMNS>
struct Result {
  static constexpr int TILES = COLUMNS / 8;
  float at[TILES][4];

  DEVICE void scale_rows(float first, float second) {
    EACH (j, TILES)
      EACH (e, 4) at[j][e] *= e < 2 ? first : second;
  }
};

// A warp's rows of a plane, in registers. word(j, i) is at the places of a Result's at[j][2 * i] and the
// next.
template <int COLUMNS>
struct Fragment {
  static constexpr int STEPS = COLUMNS / 16;
  u32 step[STEPS][4];
  DEVICE u32& word(int j, int i) { return step[j / 2][j % 2 * 2 + i]; }
  DEVICE u32 word(int j, int i) const { return step[j / 2][j % 2 * 2 + i]; }

  template <int ROWS>
  DEVICE void store(Plane<ROWS, COLUMNS>& plane) const {
#if WGMMA
    EACH (k, STEPS) store_matrices(step[k], plane.words, plane.down(plane.warp_row(), k));
#else
    EACH (j, 2 * STEPS)
      EACH (i, 2) plane.word(result_row(i) % ROWS, result_pair(j)) = word(j, i);
#endif
  }
  template <int ROWS>
  DEVICE void load(const Plane<ROWS, COLUMNS>& plane) {
    EACH (k, STEPS) load_matrices<false>(step[k], plane.words, plane.down(plane.warp_row(), k));
  }
  template <int ROWS>
  DEVICE void load_transposed(const Plane<COLUMNS, ROWS>& plane) {
    EACH (k, STEPS) load_matrices<true>(step[k], plane.words[16 * k], plane.across(group_warp()));
  }
};

// A left operand: a fragment for each part of its numbers.
template <int COLUMNS>
struct Left {
  static constexpr int TILES = COLUMNS / 8;
  Fragment<COLUMNS> part[PARTS];

  DEVICE Pair pair(int j, int i) const {
    Parts parts;
    EACH (p, PARTS) parts.word[p] = part[p].word(j, i);
    return join(parts);
  }
  DEVICE void set(int j, int i, float first, float second) {
    const Parts parts = split(pair_of(first, second));
    EACH (p, PARTS) part[p].word(j, i) = parts.word[p];
  }

  DEVICE void store(auto& panel) const {
    EACH (p, PARTS) part[p].store(panel.part[p]);
  }
  DEVICE void load(const auto& panel) {
    EACH (p, PARTS) part[p].load(panel.part[p]);
  }
  DEVICE void load_transposed(const auto& panel) {
    EACH (p, PARTS) part[p].load_transposed(panel.part[p]);
  }

  DEVICE void scale_rows(const float (&factor)[2]) {
    EACH (j, TILES)
      EACH (i, 2) set(j, i, low(pair(j, i)) * factor[i], high(pair(j, i)) * factor[i]);
  }
  // Multiplies column c by 2 ^ (exponents[c] + shift).
  DEVICE void scale_columns(const Exponent* exponents, Exponent shift) {
    EACH (j, TILES) {
      const auto e = reinterpret_cast<const Vector<Exponent, 2>*>(exponents)[result_pair(j)];
      const float first = power(e[0] + shift), second = power(e[1] + shift);
      EACH (i, 2) set(j, i, low(pair(j, i)) * first, high(pair(j, i)) * second);
    }
  }
};

template <int COLUMNS>
DEVICE Left<COLUMNS> rounded(const Result<COLUMNS>& result) {
  Left<COLUMNS> left;
  EACH (j, COLUMNS / 8)
    EACH (i, 2) left.set(j, i, result.at[j][2 * i], result.at[j][2 * i + 1]);
  return left;
}

// Keeps the compiler from moving ordinary code's use of a result past the start or the end of a product.
template <int COLUMNS>
DEVICE void pin(Result<COLUMNS>& result) {
#if WGMMA
  EACH (j, COLUMNS / 8)
    EACH (e, 4) pin(result.at[j][e]);
#endif
}
template <int COLUMNS, int COUNT>
DEVICE void pin(Result<COLUMNS> (&results)[COUNT]) {
  EACH (i, COUNT) pin(results[i]);
}

// Waits for every product under way; name their results.
DEVICE void finish(auto&... results) {
#if WGMMA
  wgmma_wait();
#endif
  (pin(results), ...);
}

enum Form { PLAIN, TRANSPOSED };

// Which blocks of a panel's rows a product needs, beside the warp's own. Only mma can skip the others.
enum Others { EARLIER, LATER, ALL };
template <Others OTHERS>
DEVICE bool needs(int block) {
  return OTHERS == ALL || (OTHERS == EARLIER ? block <= group_warp() : block >= group_warp());
}

template <Form FORM, Others OTHERS, int WIDTH, int DEPTH, int ROWS, int COLUMNS>
DEVICE void multiply_part(Result<WIDTH>& result, const Fragment<DEPTH>& left,
                          const Plane<ROWS, COLUMNS>& plane, bool add) {
  static_assert(FORM == PLAIN ? ROWS == DEPTH && COLUMNS == WIDTH : ROWS == WIDTH && COLUMNS == DEPTH);
#if WGMMA
  EACH (k, DEPTH / 16)
    wgmma<FORM == PLAIN, 2 * COLUMNS>(result.at, left.step[k],
                                      FORM == PLAIN ? plane.words[16 * k] : plane.words[0] + 8 * k, add || k);
#else
  if (!add) result = {};
  EACH (block, ROWS / 16) {
    if (!needs<OTHERS>(block)) continue;
    EACH (i, COLUMNS / 16) {
      const int k = FORM == PLAIN ? block : i, j = FORM == PLAIN ? i : block;
      u32 right[4];
      load_matrices<FORM == PLAIN>(right, plane.words[16 * block],
                                   FORM == PLAIN ? plane.down(0, i) : plane.across(i));
      mma(result.at[2 * j], left.step[k], right[0], right[1]);
      mma(result.at[2 * j + 1], left.step[k], right[2], right[3]);
    }
  }
#endif
}

// The smallest terms come first, and those below the last part's precision are left out.
template <Form FORM, Others OTHERS, int DEPTH>
DEVICE void multiply_parts(auto& result, Left<DEPTH>& left, const auto& panel, bool add) {
#if WGMMA
  EACH (p, PARTS)
    EACH (k, DEPTH / 16)
      EACH (e, 4) pin(left.part[p].step[k][e]);
  wgmma_fence();
#endif
  EACH (size, PARTS)
    EACH (p, PARTS - size)
      multiply_part<FORM, OTHERS>(result, left.part[p], panel.part[PARTS - 1 - size - p], add || size || p);
#if WGMMA
  wgmma_commit();
#endif
}

// result = left * panel, or left * panel^T; plus result if `add`.
template <Form FORM, Others OTHERS = ALL, int WIDTH>
DEVICE void multiply(Result<WIDTH>& result, auto& left, const auto& panel, bool add) {
  if (!EXACT || !add) return multiply_parts<FORM, OTHERS>(result, left, panel, add);
  // Tensor cores round their sums towards zero, which would shrink a long-lived state.
  Result<WIDTH> product;
  multiply_parts<FORM, OTHERS>(product, left, panel, false);
  finish(product, result);
  EACH (j, WIDTH / 8)
    EACH (e, 4) result.at[j][e] += product.at[j][e];
}

// The barrier between writing panels and multiplying by them.
DEVICE void publish_panels() {
#if WGMMA
  wgmma_publish();
#endif
  sync_block();
}
