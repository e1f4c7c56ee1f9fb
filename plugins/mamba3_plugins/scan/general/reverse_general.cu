// The general route's pass backwards in time. With `later` the dS that comes from token t + 1, and
// `now` = later + sum_r dy_r (x) q_r,  dU = carry_{t+1} later + gamma_t now,  dv_r = dU k_r,  dk_r = dU^T
// v_r.
#include "scan/general/general_backward.cuh"

struct Args : PoolArgs {
  const float* d_last_ssm;
  T *d_proj, *d_qk;
  float *d_first_ssm, *saved, *saved_theta, *d_theta, *row_sums, *skip_sums;
  Scalars* d_scalars;
};

struct Shared {
  Tile tile;
  float dy[TILE][R][P_PADDED];
  float dv[2][TILE][R][P_PADDED], dk[2][TILE][R][N_PADDED];  // the products with `later`, and with `now`
};

KERNEL(THREADS, 1) ENTRY(const Args a) {
  Shared& s = shared<Shared>();
  Tile& tile = s.tile;
  const int head = block_index() % H;
  const Row row = find_row(a, block_index() / H, head);
  const i64 at_ssm = i64(block_index()) * P * N;
  State d_state = {};
  Transposed transposed = {};
  if (!row.stateless) d_state.load(a.d_last_ssm + at_ssm), transposed.load<true>(a.d_last_ssm + at_ssm);
  const float skip = a.params[SKIP + head];
  ValueGradients sums = {};
  Own scales[R];
  EACH (r, R)
    EACH (e, OWN_P) scales[r][e] = has_p(e) ? mimo(a, MIMO_X, head, r, own_p(e)) : 0;
  float carry_after_tile = 0;

  for (int begin = (CEIL_DIV(row.length, TILE) - 1) * TILE; begin >= 0; begin -= TILE) {
    const int count = smaller(TILE, row.length - begin);
    const i64 first = row.first + begin;
    for (int j = thread_index(); j < K; j += THREADS) tile.theta[0][j] = theta_at(a, row, begin, head)[j];
    for (int t = 0; t < count; ++t)
      for (int i = thread_index(); i < R * P_PADDED; i += THREADS)
        s.dy[t][i / P_PADDED][i % P_PADDED] = dy_at(a, first + t, head)[i];
    stage_tokens(tile, a, a.proj + first * WIDTH, count, head);

    for (int t = count - 1; t >= 0; --t) {
      EACH (now, 2) {
        if (now) d_state.add_outer(1, s.dy[t], tile.q[t]), transposed.add_outer(1, tile.q[t], s.dy[t]);
        d_state.multiply(s.dv[now][t], tile.k[t + 1]);
        transposed.multiply(s.dk[now][t], tile.v[t + 1]);
      }
      const float alpha = expf(tile.gates[t].log_alpha);
      d_state.scale(alpha), transposed.scale(alpha);
    }
    sync_block();

    for (int t = warp_index(); t < count; t += WARPS) {
      const float carry = t + 1 < count ? tile.gates[t + 1].carry : carry_after_tile,
                  gamma = tile.gates[t].gamma;
      const i64 at_x = (first + t) * WIDTH + AT_X + head * P;
      float d_carry = 0, d_gamma = 0;
      Own x, dx = {};
      EACH (e, OWN_P) x[e] = has_p(e) ? widen(a.proj[at_x + own_p(e)]) : 0;
      EACH (r, R) {
        Own dv;
        EACH (e, OWN_P) {
          const int p = own_p(e);
          d_carry = fmaf(tile.v[t + 1][r][p], s.dv[0][t][r][p], d_carry);
          d_gamma = fmaf(tile.v[t + 1][r][p], s.dv[1][t][r][p], d_gamma);
          sums.skip = fmaf(tile.v[t + 1][r][p], s.dy[t][r][p], sums.skip);
          dv[e] = carry * s.dv[0][t][r][p] + gamma * s.dv[1][t][r][p] + skip * s.dy[t][r][p];
        }
        sums.add(scales[r], r, dv, x, dx);
        for (int n = lane_index(); n < N; n += 32)
          s.dk[0][t][r][n] = carry * s.dk[0][t][r][n] + gamma * s.dk[1][t][r][n];
      }
      EACH (e, OWN_P)
        if (has_p(e)) a.d_proj[at_x + own_p(e)] = narrow(dx[e]);
      sync_warp();
      const float dot = emit(a, first + t, head, false, tile.k[t + 1], s.dk[0][t], tile.theta[t + 1]);
      d_carry = lane_sum(d_carry), d_gamma = lane_sum(d_gamma);
      Scalars& scalars = d_scalars_at(a, first + t, head);
      if (lane_index() == 0) scalars = {scalars.decay - dot, d_gamma, d_carry};
    }
    carry_after_tile = tile.gates[0].carry;
    sync_block();
  }
  if (!row.stateless) d_state.store(a.d_first_ssm + at_ssm);
  sums.store(a, block_index() / H, head);
}
