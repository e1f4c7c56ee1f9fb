// The general route's view of one head: the state in registers, and a tile of tokens in shared memory.
// All arithmetic is float32, for any P, N and R.
#pragma once
#include "scan/general/float_state.cuh"

constexpr int K_PADDED = K ? K : 1;

// TILE tokens, zero past P and N. Entry 0 of k, v and theta is the token before the tile.
struct alignas(16) Tile {
  float q[TILE][R][N_PADDED];
  float k[TILE + 1][R][N_PADDED];
  float v[TILE + 1][R][P_PADDED];
  float z[TILE][P_PADDED];
  float theta[TILE + 1][K_PADDED];
  Gates gates[TILE];
  float omega[TILE][K_PADDED];  // radians per unit of dt
};

// The staging functions are each one warp's job, and load all they need before they use any of it.

DEVICE void stage_normed(float* to, const T* from, const float* weight, const float* bias) {
  float x[OWN_QUADS], w[OWN_QUADS], b[OWN_QUADS], squares = 0;
  EACH (j, OWN_QUADS) {
    const int n = j * 32 + lane_index();
    x[j] = n < N ? widen(from[n]) : 0, w[j] = n < N ? weight[n] : 0, b[j] = n < N ? bias[n] : 0;
  }
  EACH (j, OWN_QUADS) squares = fmaf(x[j], x[j], squares);
  const float scale = norm_scale(squares);
  EACH (j, OWN_QUADS) to[j * 32 + lane_index()] = fmaf(x[j] * scale, w[j], b[j]);
}

DEVICE void stage_values(float (&v)[R][P_PADDED], const LayerArgs& a, int head, int p, float x) {
  EACH (r, R) v[r][p] = p < P ? x * mimo(a, MIMO_X, head, r, p) : 0;
}

// Entry 0, from the pool.
DEVICE void stage_state(Tile& tile, const LayerArgs& a, const Row& row, int head) {
  for (int job = warp_index(); job < R + 2; job += WARPS) {
    if (job < R) {
      float k[OWN_QUADS];
      EACH (j, OWN_QUADS) {
        const int n = j * 32 + lane_index();
        k[j] = n < N && !row.stateless ? row.k[job * H * N + n] : 0;
      }
      EACH (j, OWN_QUADS) tile.k[0][job][j * 32 + lane_index()] = k[j];
    } else if (job == R) {
      float x[P_PADDED / 32];
      EACH (i, P_PADDED / 32) {
        const int p = i * 32 + lane_index();
        x[i] = p < P && !row.stateless ? row.v[p] : 0;
      }
      EACH (i, P_PADDED / 32) stage_values(tile.v[0], a, head, i * 32 + lane_index(), x[i]);
    } else {
      for (int j = lane_index(); j < K; j += 32) tile.theta[0][j] = row.stateless ? 0 : row.angle[j];
    }
  }
}

// `count` tokens from `tokens` on, given theta[0]. Ends with a barrier.
DEVICE void stage_tokens(Tile& tile, const LayerArgs& a, const T* tokens, int count, int head) {
  constexpr int JOBS = 2 * R + 2;
  for (int index = warp_index(); index < count * JOBS; index += WARPS) {
    const int t = index / JOBS, job = index % JOBS, r = job / 2;
    const T* token = tokens + i64(t) * WIDTH;
    if (job < 2 * R) {
      const bool c = job & 1;
      stage_normed(c ? tile.q[t][r] : tile.k[t + 1][r],
                   token + (c ? AT_C : AT_B) + (r * G + head / (H / G)) * N, a.params + (c ? C_NORM : B_NORM),
                   a.params + (c ? C_BIAS : B_BIAS) + (head * R + r) * N);
    } else if (job == 2 * R) {
      T x[P_PADDED / 32], z[P_PADDED / 32];
      EACH (i, P_PADDED / 32) {
        const int p = i * 32 + lane_index();
        x[i] = p < P ? token[AT_X + head * P + p] : 0, z[i] = p < P ? token[AT_Z + head * P + p] : 0;
      }
      EACH (i, P_PADDED / 32) {
        stage_values(tile.v[t + 1], a, head, i * 32 + lane_index(), widen(x[i]));
        tile.z[t][i * 32 + lane_index()] = widen(z[i]);
      }
    } else {
      const RawGates raw = load_gates(token, head);
      const float dt_bias = a.params[DT_BIAS + head];
      for (int j = lane_index(); j < K; j += 32) tile.omega[t][j] = PI * tanhf(widen(token[AT_ANGLES + j]));
      if (lane_index() == 0) tile.gates[t] = activate(raw, dt_bias);
    }
  }
  sync_block();
  for (int index = thread_index(); index < count * K; index += THREADS) {
    const int t = index / K_PADDED, j = index % K_PADDED, u = pair_index(j, 0), w = pair_index(j, 1);
    float theta = tile.theta[0][j], sin, cos;
    for (int s = 0; s <= t; ++s) theta = wrap(fmaf(tile.omega[s][j], tile.gates[s].dt, theta));
    tile.theta[t + 1][j] = theta;
    small_sincos(theta, sin, cos);
    EACH (r, R) {
      rotate(tile.q[t][r][u], tile.q[t][r][w], sin, cos);
      rotate(tile.k[t + 1][r][u], tile.k[t + 1][r][w], sin, cos);
    }
  }
  sync_block();
}

// Takes the state past token t of the tile.
DEVICE void advance(State& state, const Tile& tile, int t) {
  const Gates gates = tile.gates[t];
  state.add_outer(gates.carry, tile.v[t], tile.k[t]);
  state.scale(expf(gates.log_alpha));
  state.add_outer(gates.gamma, tile.v[t + 1], tile.k[t + 1]);
}

// Makes the last token of a full tile the next tile's entry 0. Ends with a barrier.
DEVICE void roll(Tile& tile) {
  for (int r = 0; r < R; ++r) {
    for (int n = thread_index(); n < N_PADDED; n += THREADS) tile.k[0][r][n] = tile.k[TILE][r][n];
    for (int p = thread_index(); p < P_PADDED; p += THREADS) tile.v[0][r][p] = tile.v[TILE][r][p];
  }
  for (int j = thread_index(); j < K; j += THREADS) tile.theta[0][j] = tile.theta[TILE][j];
  sync_block();
}

// Writes all of the state but S, after the row's last tile of `count` tokens.
DEVICE void store_last_token(const Tile& tile, const LayerArgs& a, const Row& row, int head, int count) {
  const int index = THREADS - 1 - thread_index();  // the first warps are busy with the output
  const T* x = a.proj + (row.first + row.length - 1) * WIDTH + AT_X + head * P;
  for (int i = index; i < R * N; i += THREADS) row.k[i / N * H * N + i % N] = tile.k[count][i / N][i % N];
  for (int j = index; j < K; j += THREADS) row.angle[j] = tile.theta[count][j];
  for (int p = index; p < P; p += THREADS) row.v[p] = widen(x[p]);
}
