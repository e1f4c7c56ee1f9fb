// What the tensor-core replay leaves for the kernels that run backwards in time.
#pragma once
#include "scan/gradients/output_gate.cuh"
#include "scan/tensor/tensor_state.cuh"

struct BackwardArgs : SegmentArgs {
  T* d_qk;
  float* saved_theta;  // (spans, H, K_LANES), at each chunk's start
};

// A chunk's dy, which is zero past the row's end, and its S at the start. They wait in the 64 rows of `d_qk`
// that reverse_tensor.cu will overwrite: dy's planes side by side from the left, and S's up to the right. A
// short last chunk has too few rows, so 64 spare rows for each row of the batch follow the tokens'.
struct Saved {
  static constexpr i64 ROW_BYTES = D_QK_ROW * sizeof(T);
  char* first;

  DEVICE Saved(const BackwardArgs& a, const Segment& segment, const Row& row, int begin) {
    const i64 token = begin + CHUNK <= row.length ? row.first + begin : count_tokens(a) + segment.row * CHUNK;
    first = reinterpret_cast<char*>(d_qk_at(a, token, segment.head, false, 0) + slice_index() * D_QK_SLICE);
  }

  // Calls move(piece in shared memory, saved piece) for this thread's share.
  template <int ROWS, int COLUMNS>
  static DEVICE void each_piece(Panel<ROWS, COLUMNS>& panel, char* saved, auto move) {
    constexpr int PIECES = COLUMNS / 8, AT_ONCE = 128 / PIECES;  // rows
    const int row = group_thread() / PIECES, piece = group_thread() % PIECES;
    if (ROWS < AT_ONCE && row >= ROWS) return;
    saved += row * ROW_BYTES + 16 * piece;
    EACH (p, PARTS)
      EACH (i, CEIL_DIV(ROWS, AT_ONCE))
        move(reinterpret_cast<Words<4>*>(panel.part[p].words[AT_ONCE * i]) +
                 panel.part[p].piece_at(row, piece) / 16,
             reinterpret_cast<Words<4>*>(saved + AT_ONCE * i * ROW_BYTES + 2 * COLUMNS * p));
  }
  DEVICE void each_piece(StatePanels& ssm, auto move) const {
    EACH (i, PANELS)
      each_piece(ssm[i], first + D_QK_SLICE * sizeof(T) - (PANELS - i) * PARTS * 2 * TILE_N, move);
  }

  DEVICE void write(StatePanels& ssm) const {
    each_piece(ssm, [](Words<4>* own, Words<4>* saved) { *saved = *own; });
  }

  // This lane's pair of one of its rows.
  DEVICE void write_dy(int row, const Own& dy) const {
    char* to = first + (16 * group_warp() + ValueLanes::row()) * ROW_BYTES + 4 * ValueLanes::pair();
    const Parts parts = split(pair_of(dy[0], dy[1]));
    EACH (p, PARTS) *reinterpret_cast<u32*>(to + row * ROW_BYTES + 2 * TILE_P * p) = parts.word[p];
  }

  // They are there after await_copies() and a barrier.
  DEVICE void fetch(StatePanels& ssm) const {
    each_piece(ssm, [](Words<4>* own, Words<4>* saved) { copy_async(own, saved); });
  }
  DEVICE void fetch_dy(Values& dy) const {
    each_piece(dy, first, [](Words<4>* own, Words<4>* saved) { copy_async(own, saved); });
  }
};

DEVICE i64 span_of(const Segment& segment, const Row& row, int begin) {
  return first_span(row.first, segment.row, CHUNK) + begin / CHUNK;
}

DEVICE float* theta_at(const BackwardArgs& a, const Segment& segment, const Row& row, int begin) {
  return a.saved_theta + (span_of(segment, row, begin) * H + segment.head) * K_LANES + KeyLanes::pair();
}
