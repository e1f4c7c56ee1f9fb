// The single-token step, in float32, for any sizes: one block for each (row, head).
//
// S is read once. Unless it is due to be written, the pending tokens of ring.cuh reach the output as in
// attention, each through its k . q. Heads fall due in turn, so that every step takes the same time.
//
// EARLY is for a small batch, whose time is latency: the state is fetched while the launch before is running.
#include "scan/step/ring.cuh"

struct Args : PoolArgs {
  T* out;     // (tokens, H, P)
  i64 ahead;  // in blocks: whose state to prefetch
};

constexpr int PAIRS = CEIL_DIV(N, 2), OWN_PAIRS = CEIL_DIV(PAIRS, 32), OWN_P = CEIL_DIV(P, THREADS);

struct Shared {
  Pending pending;
  float q[R][N_PADDED];
  float y[R][P_PADDED];         // S q
  float gate[R][P_PADDED];      // all that multiplies y after its norm
  float score[RING + 1][R][R];  // a pending token's k_r . q_s
  float theta[K ? K : 1];
  float log_decay, squares[R][WARPS];
};

// Where half of a lane's i-th pair lies. An odd N leaves an element with no partner.
DEVICE int element(int i, int half) {
  const int j = 32 * i + lane_index();
  return N % 64 == 0 || j < N / 2 ? pair_index(j, half) : j < PAIRS && !half ? N - 1 : -1;
}

// One warp: the new token's k and q of rank r. It loads all that it needs before it uses any.
DEVICE void stage_rank(Shared& s, const Args& a, const Row& row, const T* token, int head, int r) {
  constexpr int ROTATING = K ? CEIL_DIV(K, 32) : 1;
  const float dt_raw = widen(token[AT_DT + head]) + a.params[DT_BIAS + head];
  float omega[ROTATING], theta[ROTATING], x[2][OWN_PAIRS][2], bias[2][OWN_PAIRS][2], squares[2] = {};
  EACH (i, ROTATING) {
    const int j = 32 * i + lane_index();
    omega[i] = j < K ? widen(token[AT_ANGLES + j]) : 0, theta[i] = j < K ? row.angle[j] : 0;
  }
  EACH (c, 2)
    EACH (i, OWN_PAIRS)
      EACH (half, 2) {
        const int n = element(i, half);
        const float raw = n < 0 ? 0 : widen(token[(c ? AT_C : AT_B) + (r * G + head / (H / G)) * N + n]);
        squares[c] = fmaf(raw, raw, squares[c]);
        x[c][i][half] = n < 0 ? 0 : raw * a.params[(c ? C_NORM : B_NORM) + n];
        bias[c][i][half] = n < 0 ? 0 : a.params[(c ? C_BIAS : B_BIAS) + (head * R + r) * N + n];
      }
  const float scale[2] = {norm_scale(squares[0]), norm_scale(squares[1])}, dt = softplus(dt_raw);
  float* const to[2] = {s.pending.token[NEW].k[r], s.q[r]};
  EACH (i, OWN_PAIRS) {
    const int j = 32 * i + lane_index();
    float sin = 0, cos = 1;
    if (i < ROTATING && j < K) {
      const float angle = wrap(fmaf(PI * tanhf(omega[i % ROTATING]), dt, theta[i % ROTATING]));
      small_sincos(angle, sin, cos);
      if (r == 0) s.theta[j] = angle;
    }
    EACH (c, 2) {
      float (&pair)[2] = x[c][i];
      EACH (half, 2) pair[half] = fmaf(pair[half], scale[c], bias[c][i][half]);
      if (i < ROTATING) rotate(pair[0], pair[1], sin, cos);
      EACH (half, 2)
        if (element(i, half) >= 0) to[c][element(i, half)] = pair[half];
    }
  }
  if (N + lane_index() < N_PADDED) to[0][N + lane_index()] = to[1][N + lane_index()] = 0;
}

// One warp: what S and each pending token count for after the new one.
DEVICE void stage_weights(Shared& s, const Args& a, const Row& row, const T* token, int head, int count) {
  const int t = lane_index();
  float weight = 0, log_decay = 0;
  if (row.has_ring) {
    log_decay = ring_of(row).log_decay;
    if (t >= LAST && t < LAST + RING) weight = ring_of(row).weight[t - LAST];
  }
  const Gates gates = activate(load_gates(token, head), a.params[DT_BIAS + head]);
  weight = t == NEW ? gates.gamma : (weight + (t == LAST ? gates.carry : 0)) * expf(gates.log_alpha);
  if (t < OLDER + count) s.pending.weight[t] = weight;
  if (t == 0) s.log_decay = log_decay + gates.log_alpha;
}

// One warp: the new token's x, and its gate of rank r.
DEVICE void stage_gate(Shared& s, const Args& a, const T* token, int head, int r) {
  float x[P_PADDED / 32], z[P_PADDED / 32], scale[P_PADDED / 32];
  EACH (i, P_PADDED / 32) {
    const int p = smaller(32 * i + lane_index(), P - 1);
    x[i] = widen(token[AT_X + head * P + p]);
    z[i] = widen(token[AT_Z + head * P + p]) * mimo(a, MIMO_Z, head, r, p);
    scale[i] = mimo(a, MIMO_O, head, r, p) * (OUT_NORM ? a.params[Y_NORM + head * P + p] : 1);
  }
  EACH (i, P_PADDED / 32) {
    const int p = 32 * i + lane_index();
    if (r == 0) s.pending.token[NEW].x[p] = p < P ? x[i] : 0;
    s.gate[r][p] = scale[i] * (MAMBA2 ? 1 : silu(z[i]));
  }
}

// Eight lanes for each k, as for a row of S.
DEVICE void score(Shared& s, int tokens) {
  for (int first = 4 * warp_index(); first < tokens * R; first += 4 * WARPS) {
    const int index = smaller(first + lane_index() / 8, tokens * R - 1), t = index / R, r = index % R;
    float sum[R] = {};
    EACH (j, OWN_QUADS) {
      const Floats<4> k = State::quad(s.pending.token[t].k[r], j);
      EACH (other, R) {
        const Floats<4> q = State::quad(s.q[other], j);
        EACH (e, 4) sum[other] = fmaf(k[e], q[e], sum[other]);
      }
    }
    EACH (other, R) {
      sum[other] = lane_sum<8>(sum[other]);
      if (lane_index() % 8 == 0 && index == first + lane_index() / 8) s.score[t][r][other] = sum[other];
    }
  }
}

// A thread for each p: adds `tokens` pending tokens and the skip to decay * S q, norms and gates.
DEVICE void write_output(Shared& s, T* out, float decay, int tokens, float skip) {
  const Pending& pending = s.pending;
  float y[OWN_P][R] = {}, scale[R];
  EACH (i, OWN_P) {
    const int p = i * THREADS + thread_index();
    if (p >= P) continue;
    EACH (r, R) y[i][r] = fmaf(skip * pending.token[NEW].x[p], pending.value_scale(r, p), decay * s.y[r][p]);
    for (int t = 0; t < tokens; ++t)
      EACH (r, R) {
        const float v = pending.weight[t] * pending.token[t].x[p] * pending.value_scale(r, p);
        EACH (other, R) y[i][other] = fmaf(v, s.score[t][r][other], y[i][other]);
      }
  }
  EACH (r, R) {
    float squares = 0;
    EACH (i, OWN_P) squares = fmaf(y[i][r], y[i][r], squares);
    scale[r] = OUT_NORM ? inverse_sqrt(block_sum(squares, s.squares[r]) / P + NORM_EPS) : 1;
  }
  EACH (i, OWN_P) {
    const int p = i * THREADS + thread_index();
    if (p >= P) continue;
    float sum = 0;
    EACH (r, R) sum = fmaf(y[i][r] * scale[r], s.gate[r][p], sum);
    out[p] = narrow(sum);
  }
}

// The new token becomes the last one, which joins the ring unless S has taken it.
DEVICE void remember(const Shared& s, const Row& row, int count, u32 steps, bool due) {
  const int own = Pending::fetcher();  // the first warps have the scores to find
  if (own < 0) return;
  const Token& token = s.pending.token[NEW];
  const auto copy = [&](float* to, const float* from, int floats, bool aligned) {
    for (int i = 4 * own; aligned && i < floats; i += 2 * THREADS)
      *reinterpret_cast<Floats<4>*>(to + i) = *reinterpret_cast<const Floats<4>*>(from + i);
    for (int i = own; !aligned && i < floats; i += THREADS / 2) to[i] = from[i];
  };
  EACH (r, R) copy(row.k + r * H * N, token.k[r], N, N % 4 == 0);
  copy(row.v, token.x, P, P % 4 == 0);
  copy(row.angle, s.theta, K, false);
  if (!row.has_ring) return;
  Ring& ring = ring_of(row);
  if (own == 0) {
    ring.count = due ? 0 : count + 1, ring.steps = steps + 1;
    ring.log_decay = due ? 0 : s.log_decay, ring.weight[0] = due ? 0 : s.pending.weight[NEW];
  }
  if (due) return;
  if (own <= count) ring.weight[1 + own] = s.pending.weight[own < count ? OLDER + own : LAST];
  copy(reinterpret_cast<float*>(ring.pieces(count)), s.pending.token[LAST].k[0], 4 * TOKEN_PIECES, true);
  if (MIMO && count == 0) copy(ring.mimo_x(), s.pending.mimo_x[0], R * P_PADDED, true);
}

DEVICE void prefetch_state(const Args& a, i64 block) {
  if (block >= a.batch * H) return;
  const Row row = find_row<false>(a, u32(block) / H, u32(block) % H);
  if (row.length == 0) return;
  prefetch(row.ssm, 4 * row.ssm_floats() + (row.has_ring ? sizeof(Ring) : 0));
  EACH (r, R) prefetch(row.k + r * H * N, 4 * N);
  prefetch(row.v, 4 * P), prefetch(row.angle, 4 * K);
}

KERNEL(THREADS, RESIDENT_BLOCKS) ENTRY(const Args a) {
  allow_next_launch();
  const int head = block_index() % H;
  // A small batch's time is latency, so it asks for its memory while the launch before it is still running.
  if (a.batch * H < a.ahead && thread_index() == 0) {
    constexpr int SHARE = CEIL_DIV(SKIP + H, 4 * H) * 4;
    if (block_index() < H) prefetch(a.params + head * SHARE, 4 * smaller(SHARE, SKIP + H - head * SHARE));
    prefetch_state(a, block_index());
  }
  if (!EARLY) await_previous_launch();
  Shared& s = shared<Shared>();
  const Row row = find_row<false>(a, block_index() / H, head);
  if (EARLY && row.length == 0) await_previous_launch();
  if (row.length == 0) return fill_padding(a.out, row, head, 0, row.span);

  const int count = ring_count(row);
  const u32 steps = row.steps();
  const float skip = a.params[SKIP + head];
  const T* token = a.proj + row.first * WIDTH;
  const auto fetch = [&] { s.pending.fetch(row, count, a.params + MIMO_X + head * R * P, P); };
  constexpr bool FETCHERS_HAVE_JOBS = !EARLY && 2 * R > WARPS / 2;  // which should not wait for `count`
  if (!FETCHERS_HAVE_JOBS) fetch();
  State state;
  if (EARLY) state.fetch(row), await_previous_launch();
  for (int job = warp_index(); job < 2 * R; job += WARPS) {
    if (job < R)
      stage_rank(s, a, row, token, head, job);
    else
      stage_gate(s, a, token, head, job - R);
  }
  if (warp_index() == WARPS - 1) stage_weights(s, a, row, token, head, count);
  if (!EARLY) state.fetch(row);  // only now, so that the jobs have its registers
  if (FETCHERS_HAVE_JOBS) fetch();
  await_copies();
  sync_block();

  const bool due = !row.has_ring || count == RING - 1 || (steps + head) % RING == 0;
  if (!due) score(s, OLDER + count);
  remember(s, row, count, steps, due);
  state.arrive(row);
  if (due) {
    s.pending.add_to(state, s.log_decay, NEW, OLDER + count);
    state.put(row, steps);
  }
  state.multiply(s.y, s.q);
  sync_block();
  // Blocks start in order, so asking for a later one's state keeps memory busy while the resident ones
  // compute.
  if (!EARLY && thread_index() == THREADS - 1) prefetch_state(a, block_index() + a.ahead);
  write_output(s, a.out + (row.first * H + head) * P, due ? 1 : expf(s.log_decay), due ? 0 : OLDER + count,
               skip);
}
