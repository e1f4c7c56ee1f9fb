// The general forward scan: one block for each (row, head) runs the recurrence, a tile of tokens at a time.
#include "scan/general/general.cuh"

struct Args : PoolArgs {
  T* out;  // (tokens, H, P)
};

struct Shared {
  Tile tile;
  float y[TILE][R][P_PADDED];  // S q
};

// One warp: adds the skip, then norms, gates and sums the ranks of token t.
DEVICE void write_output(const Shared& s, const Args& a, int head, int t, float skip, T* out) {
  float sum[P_PADDED / 32] = {};
  EACH (r, R) {
    float y[P_PADDED / 32], squares = 0;
    EACH (i, P_PADDED / 32) {
      const int p = i * 32 + lane_index();
      y[i] = p < P ? fmaf(skip, s.tile.v[t + 1][r][p], s.y[t][r][p]) : 0;
      squares = fmaf(y[i], y[i], squares);
    }
    const float scale = OUT_NORM ? inverse_sqrt(lane_sum(squares) / P + NORM_EPS) : 1;
    EACH (i, P_PADDED / 32) {
      const int p = i * 32 + lane_index();
      if (p >= P) continue;
      if (OUT_NORM) y[i] *= scale * a.params[Y_NORM + head * P + p];
      const float gate = MAMBA2 ? 1 : silu(s.tile.z[t][p] * mimo(a, MIMO_Z, head, r, p));
      sum[i] += mimo(a, MIMO_O, head, r, p) * y[i] * gate;
    }
  }
  EACH (i, P_PADDED / 32)
    if (const int p = i * 32 + lane_index(); p < P) out[p] = narrow(sum[i]);
}

KERNEL(THREADS, RESIDENT_BLOCKS) ENTRY(const Args a) {
  Shared& s = shared<Shared>();
  const int head = block_index() % H;
  const Row row = find_row(a, block_index() / H, head);
  fill_padding(a.out, row, head, 0, row.span);
  if (row.length == 0) return;

  State state = {};
  if (!row.stateless) state.fetch(row), state.arrive(row);
  const float skip = a.params[SKIP + head];
  stage_state(s.tile, a, row, head);
  for (int begin = 0;; begin += TILE) {
    const int count = TILE == 1 ? 1 : smaller(TILE, row.length - begin);
    const bool last = begin + count == row.length;
    const T* tokens = a.proj + (row.first + begin) * WIDTH;
    stage_tokens(s.tile, a, tokens, count, head);
    for (int t = 0; t < count; ++t) {
      advance(state, s.tile, t);
      state.multiply(s.y[t], s.tile.q[t]);
    }
    if (last && !row.stateless) state.put(row, row.steps());
    sync_block();
    for (int t = warp_index(); t < count; t += WARPS)
      write_output(s, a, head, t, skip, a.out + ((row.first + begin + t) * H + head) * P);
    if (last && !row.stateless) store_last_token(s.tile, a, row, head, count);
    if (last) return;
    roll(s.tile);
  }
}
