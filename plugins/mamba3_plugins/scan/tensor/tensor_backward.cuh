// What the tensor-core replay leaves for the reverse walk.
#pragma once
#include "scan/gradients/output_gate.cuh"
#include "scan/tensor/tensor_state.cuh"

struct Saved {
  Panel ssm[PANELS];  // at the chunk's start
  Panel dy;           // zero past the row's end
};

DEVICE i64 span_of(const Row& row, int begin) {
  return first_span(row.first, block_index() / H, CHUNK) + begin / CHUNK;
}

// A chunk's Saved waits in the 64 rows of `d_qk` that the reverse walk will overwrite, its panels side by
// side. A short last chunk has too few of those, so 64 spare rows for each row of the batch follow the
// tokens'.
DEVICE T* saved_at(const auto& a, const Row& row, int begin, int head) {
  const i64 token =
      begin + CHUNK <= row.length ? row.first + begin : count_tokens(a) + block_index() / H * CHUNK;
  return d_qk_at(a, token, head, false, 0);
}

// Calls move(piece in shared memory, piece in `saved`) for this thread's share of the first COUNT panels.
template <int COUNT, class Move>
DEVICE void each_saved_piece(Panel* panels, T* saved, Move move) {
  const int row = thread_index() / 8, piece = thread_index() % 8;
  saved += i64(row) * D_QK_ROW + 8 * piece;
  EACH (panel, COUNT)
    EACH (i, 4)
      move(reinterpret_cast<Words<4>*>(panels[panel].words[16 * i]) + Panel::piece_at(row, piece) / 16,
           reinterpret_cast<Words<4>*>(saved + 16 * i * D_QK_ROW + 64 * panel));
}

// `saved_theta` is (spans, H, K_LANES), at the chunk's start.
DEVICE float* theta_at(const auto& a, i64 span, int head) {
  return a.saved_theta + (span * H + head) * K_LANES + lane_index();
}
