// Products of 64 x 64 matrices by four warps: by wgmma on Hopper, and by mma elsewhere.
//
// Warp w holds rows 16 w to 16 w + 15 of the left operand and of the result in registers. The right operand
// is a panel in shared memory. Between multiply() and finish() the operands and the result are off limits.
#pragma once
#include "cuda/common.cuh"

// 64 rows of 64 elements. Within a row, 16-byte pieces are swizzled, so that rows and columns both spread
// over all banks.
struct alignas(1024) Panel {
  u32 words[64][32];
  static DEVICE int swizzle(int row, int pair) { return pair ^ (row & 7) << 2; }
  DEVICE u32& word(int row, int pair) { return words[row][swizzle(row, pair)]; }
  DEVICE const u32& word(int row, int pair) const { return words[row][swizzle(row, pair)]; }
  static DEVICE u32 piece_at(u32 row, u32 index) { return row * 128 + ((index ^ row % 8) << 4); }  // in bytes

  // Four of the warp's rows from its `first`, with lane l on pair l.
  static DEVICE u32 rows_at(int first) {
    return piece_at(warp_index() * 16 + first % 8 + lane_index() / 8, lane_index() % 8);
  }
  DEVICE void store_rows(int first, const u32 (&pairs)[4]) {
#if WGMMA
    store_matrices(pairs, words[first & 8], rows_at(first));
#else
    EACH (i, 4) word(warp_index() * 16 + first + i, lane_index()) = pairs[i];
#endif
  }
  DEVICE void load_rows(int first, u32 (&pairs)[4]) const {
    load_matrices<false>(pairs, words[first & 8], rows_at(first));
  }

  // This lane's part in moving a 16 x 16 block, as matrices that go down it first, or across.
  static DEVICE u32 down(int first_row, int block) {
    return piece_at(first_row + lane_index() % 16, lane_index() / 16) ^ 32 * block;
  }
  static DEVICE u32 across(int block) {
    return piece_at(lane_index() / 16 * 8 + lane_index() % 8, lane_index() / 8 % 2) ^ 32 * block;
  }
};

// In a Result, at[j][2 * i + e] is row result_row(i) and column 2 * result_pair(j) + e.
DEVICE int result_row(int i) { return warp_index() * 16 + i * 8 + lane_index() / 4; }
DEVICE int result_pair(int j) { return j * 4 + lane_index() % 4; }

struct Result {
  float at[8][4];

  DEVICE void scale_rows(float first, float second) {
    EACH (j, 8)
      EACH (e, 4) at[j][e] *= e < 2 ? first : second;
  }
};

// A left operand. word(j, i) holds the same two places as a Result's at[j][2 * i] and at[j][2 * i + 1].
struct Left {
  u32 step[4][4];
  DEVICE u32& word(int j, int i) { return step[j / 2][j % 2 * 2 + i]; }
  DEVICE u32 word(int j, int i) const { return step[j / 2][j % 2 * 2 + i]; }

  DEVICE void store(Panel& panel) const {
#if WGMMA
    EACH (k, 4) store_matrices(step[k], panel.words, Panel::down(16 * warp_index(), k));
#else
    EACH (j, 8)
      EACH (i, 2) panel.word(result_row(i), result_pair(j)) = word(j, i);
#endif
  }

  DEVICE void load(const Panel& panel) {
    EACH (k, 4) load_matrices<false>(step[k], panel.words, Panel::down(16 * warp_index(), k));
  }
  DEVICE void load_transposed(const Panel& panel) {
    EACH (k, 4) load_matrices<true>(step[k], panel.words[16 * k], Panel::across(warp_index()));
  }
  DEVICE void scale_rows(const float (&factor)[2]) {
    EACH (j, 8)
      EACH (i, 2) word(j, i) = pack(low(word(j, i)) * factor[i], high(word(j, i)) * factor[i]);
  }
  // Multiplies column c by 2 ^ (exponents[c] + shift).
  DEVICE void scale_columns(const float* exponents, float shift) {
    EACH (j, 8) {
      const Floats<2> e = reinterpret_cast<const Floats<2>*>(exponents)[result_pair(j)];
      const float first = fast_exp2(e[0] + shift), second = fast_exp2(e[1] + shift);
      EACH (i, 2) word(j, i) = pack(low(word(j, i)) * first, high(word(j, i)) * second);
    }
  }
};

DEVICE Left rounded(const Result& result) {
  Left left;
  EACH (j, 8)
    EACH (i, 2) left.word(j, i) = pack(result.at[j][2 * i], result.at[j][2 * i + 1]);
  return left;
}

enum Form { PLAIN, TRANSPOSED };

// result = left * panel, or left * panel^T; plus result if `add`.
template <Form FORM>
DEVICE void multiply(Result& result, Left& left, const Panel& panel, bool add) {
#if WGMMA
  EACH (k, 4)
    EACH (e, 4) pin(left.step[k][e]);
  wgmma_fence();
  EACH (k, 4)
    wgmma<FORM == PLAIN>(result.at, left.step[k],
                         FORM == PLAIN ? panel.words[16 * k] : panel.words[0] + 8 * k, add || k);
  wgmma_commit();
#else
  if (!add) result = {};
  EACH (k, 4)
    EACH (j, 4) {
      u32 right[4];
      if (FORM == PLAIN)
        load_matrices<true>(right, panel.words[16 * k], Panel::down(0, j));
      else
        load_matrices<false>(right, panel.words[16 * j], Panel::across(k));
      mma(result.at[2 * j], left.step[k], right[0], right[1]);
      mma(result.at[2 * j + 1], left.step[k], right[2], right[3]);
    }
#endif
}

// Settles a result that ordinary code has written, before a product adds to it, and after finish().
DEVICE void settle(Result& result) {
#if WGMMA
  EACH (j, 8)
    EACH (e, 4) pin(result.at[j][e]);
#endif
}
template <int COUNT>
DEVICE void settle(Result (&results)[COUNT]) {
  EACH (i, COUNT) settle(results[i]);
}

// Waits for every product under way; name their results.
template <class... Results>
DEVICE void finish(Results&... results) {
#if WGMMA
  wgmma_wait();
#endif
  (settle(results), ...);
}

// The barrier between writing panels and multiplying by them.
DEVICE void publish_panels() {
#if WGMMA
  wgmma_publish();
#endif
  sync_block();
}
