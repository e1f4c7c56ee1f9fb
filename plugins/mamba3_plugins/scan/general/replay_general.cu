// The general route's backward pass begins by running the scan again, for dz, dy, and dq_r = S^T dy_r.
#include "scan/general/general_backward.cuh"

struct Args : PoolArgs {
  const T* d_out;
  T *d_proj, *d_qk;
  float *saved, *saved_theta, *d_theta, *row_sums;
  Scalars* d_scalars;
};

struct Shared {
  Tile tile;
  float y[TILE][R][P_PADDED];  // S q, and then dy
  float dq[TILE][R][N_PADDED];
};

KERNEL(THREADS, 1) ENTRY(const Args a) {
  Shared& s = shared<Shared>();
  Tile& tile = s.tile;
  const int head = block_index() % H;
  const Row row = find_row(a, block_index() / H, head);
  State state = {};
  Transposed transposed = {};
  if (!row.stateless) state.load(row.ssm), transposed.load<true>(row.ssm);
  stage_state(tile, a, row, head);
  const float skip = a.params[SKIP + head];
  GateParameters parameters;
  parameters.load(a, head);
  GateGradients sums = {};

  for (int begin = 0; begin < row.length; begin += TILE) {
    const int count = smaller(TILE, row.length - begin);
    const i64 first = row.first + begin;
    stage_tokens(tile, a, a.proj + first * WIDTH, count, head);
    for (int j = thread_index(); j < K; j += THREADS) theta_at(a, row, begin, head)[j] = tile.theta[0][j];
    for (int t = 0; t < count; ++t) {
      advance(state, tile, t);
      state.multiply(s.y[t], tile.q[t]);
    }
    sync_block();

    for (int t = warp_index(); t < count; t += WARPS) {
      Own z, d_out, dz = {};
      EACH (e, OWN_P) {
        z[e] = tile.z[t][own_p(e)];
        d_out[e] = has_p(e) ? widen(a.d_out[((first + t) * H + head) * P + own_p(e)]) : 0;
      }
      EACH (r, R) {
        Own y, dy;
        float squares = 0;
        EACH (e, OWN_P) {
          y[e] = fmaf(skip, tile.v[t + 1][r][own_p(e)], s.y[t][r][own_p(e)]);
          squares = fmaf(y[e], y[e], squares);
        }
        const float scale = OUT_NORM ? inverse_sqrt(lane_sum(squares) / P + NORM_EPS) : 1;
        EACH (e, OWN_P) y[e] *= scale;
        const float dot = sums.add(parameters, r, y, z, d_out, dz, dy);
        if (OUT_NORM) through_norm(dy, y, scale, lane_sum(dot) / P);
        EACH (e, OWN_P) s.y[t][r][own_p(e)] = dy_at(a, first + t, head)[r * P_PADDED + own_p(e)] = dy[e];
      }
      EACH (e, OWN_P)
        if (has_p(e)) a.d_proj[(first + t) * WIDTH + AT_Z + head * P + own_p(e)] = narrow(dz[e]);
    }
    sync_block();

    for (int t = 0; t < count; ++t) {
      transposed.add_outer(tile.gates[t].carry, tile.k[t], tile.v[t]);
      transposed.scale(expf(tile.gates[t].log_alpha));
      transposed.add_outer(tile.gates[t].gamma, tile.k[t + 1], tile.v[t + 1]);
      transposed.multiply(s.dq[t], s.y[t]);
    }
    sync_block();

    for (int t = warp_index(); t < count; t += WARPS) {
      const float dot = emit(a, first + t, head, true, tile.q[t], s.dq[t], tile.theta[t + 1]);
      if (lane_index() == 0) d_scalars_at(a, first + t, head).decay = dot;
    }
    if (begin + count < row.length) {
      roll(tile);
    } else if (!row.stateless) {
      state.store(row.ssm);
      store_last_token(tile, a, row, head, count);
    }
  }
  sums.store(a, block_index() / H, head);
}
