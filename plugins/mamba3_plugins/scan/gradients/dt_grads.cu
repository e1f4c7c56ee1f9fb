// Sums the gradients of decay and theta backwards over a span of tokens, one (span, head) a warp, and writes
// those of dt, A and trap. A block leaves its heads' summed gradient of omega in the `d_theta` of its first.
#include "scan/gradients/backward.cuh"

struct Args : LayerArgs {
  T* d_proj;
  float *d_first_angle, *omega, *d_theta, *span_sums;
  Scalars* d_scalars;
  Border* borders;
  Ends* ends;
};

constexpr int OWN_ANGLES = CEIL_DIV(K_LANES, 32), GROUP = 16;  // tokens at a time, one a lane
static_assert(WARPS == SUMMED_HEADS);

DEVICE i64 row_of_span(const Args& a, i64 span) {
  i64 low = 0, high = a.batch - 1;
  while (low < high) {
    const i64 middle = (low + high + 1) / 2;
    if (first_span(a.starts ? a.starts[middle] : middle * a.time, middle, span_tokens(a)) <= span)
      low = middle;
    else
      high = middle - 1;
  }
  return low;
}

// Lane t's sum over lanes t to 31.
DEVICE float sum_from_here(float x) {
#pragma unroll
  for (int gap = 1; gap < 32; gap *= 2) {
    const float later = shuffle(x, lane_index() + gap);
    if (lane_index() + gap < 32) x += later;
  }
  return x;
}

// Writes one token's part of d_proj, and returns the gradient of dt_bias.
DEVICE float write_gates(T* to, int head, RawGates raw, float dt_bias, Gates d) {
  if (MAMBA2) {
    to[AT_DT + head] = to[AT_A + head] = narrow(d.gamma + d.log_alpha * dt_bias);
    to[AT_TRAP + head] = 0;
    return d.log_alpha * activate(raw, dt_bias).dt;
  }
  const float dt = softplus(widen(raw.dt) + dt_bias), lambda = sigmoid(widen(raw.trap));
  const float x = widen(raw.a), magnitude = a_magnitude(x);
  const float slope = magnitude < A_FLOOR ? 0 : SOFTPLUS ? sigmoid(x) : x >= 0 ? 1 : magnitude * magnitude;
  d.dt += lambda * d.gamma + (1 - lambda) * d.carry - at_least(magnitude, A_FLOOR) * d.log_alpha;
  d.dt *= sigmoid(widen(raw.dt) + dt_bias);
  to[AT_DT + head] = narrow(d.dt);
  to[AT_A + head] = narrow(-d.log_alpha * dt * slope);
  to[AT_TRAP + head] = narrow((d.gamma - d.carry) * dt * lambda * (1 - lambda));
  return d.dt;
}

KERNEL(THREADS, 4) ENTRY(const Args a) {
  constexpr int BLOCKS = CEIL_DIV(H, WARPS);
  auto& d_omega = shared<float[WARPS][GROUP][32]>();
  const int lane = lane_index(), first_head = block_index() % BLOCKS * WARPS;
  const int heads = smaller(WARPS, H - first_head), head = first_head + smaller(warp_index(), heads - 1);
  const bool writes = warp_index() < heads;  // spare warps repeat the last head, to keep to the barriers
  const i64 span = block_index() / BLOCKS, job = span * H + head;
  const i64 index = row_of_span(a, span);
  const Extent row = find_extent(a, index);
  const i64 offset = (span - first_span(row.first, index, span_tokens(a))) * span_tokens(a);
  if (offset < 0 || offset >= row.length) {
    if (writes && lane == 0) a.span_sums[job] = 0;
    return;
  }
  const int begin = offset, end = begin + span_tokens(a) < row.length ? begin + span_tokens(a) : row.length;

  // What all tokens after the span add to the running sums.
  const Ends* ends = a.ends ? &ends_at(a, index, head) : nullptr;
  const Border* border = end < row.length ? borders_at(a, span + 1, head) : nullptr;
  float d_decay = ends && !border ? ends->last.dot : 0, d_angle[OWN_ANGLES] = {}, d_bias = 0;
  if (border)
    EACH (w, BORDERS) d_decay += border[w].dot;
  EACH (i, OWN_ANGLES) {
    const int j = 32 * i + lane;
    if (j >= K) continue;
    if (ends) d_angle[i] = ends->d_last_theta[j] + (border ? ends->last.cross[j] : 0);
    if (border)
      EACH (w, BORDERS) d_angle[i] -= border[w].cross[j];
  }

  const float dt_bias = a.params[DT_BIAS + head];
  for (int group = begin + (end - begin - 1) / GROUP * GROUP; group >= begin; group -= GROUP) {
    const i64 first = row.first + group;
    const int count = smaller(GROUP, end - group);
    RawGates raw = {};
    Scalars scalars = {};
    Gates d = {};
    if (lane < count) {
      raw = load_gates(a.proj + (first + lane) * WIDTH, head);
      if (group + lane == 0 && ends) d.carry = ends->d_first_carry;
      EACH (slice, SLICES) {
        const Scalars* own = &d_scalars_at(a, first + lane, head * SLICES + slice);
        const Scalars token = own[0];
        scalars.decay += token.decay, scalars.gamma += token.gamma;
        if (group + lane) d.carry += own[-1].next_carry;
      }
    }
    EACH (i, OWN_ANGLES) {
      const int j = 32 * i + lane;
      const float* d_theta = d_theta_at(a, first, head * SLICES) + d_theta_place(j);
      float own[GROUP], omega[GROUP];
      EACH (t, GROUP) {
        const bool real = t < count && j < K;
        own[t] = real ? d_theta[t * H * SLICES * K_LANES] : 0;
        if (SLICES > 1 && real) own[t] += d_theta[(t * H * SLICES + 1) * K_LANES];
        omega[t] = !real    ? 0
                   : TENSOR ? a.omega[(first + t) * K_LANES + j]
                            : PI * tanhf(widen(a.proj[(first + t) * WIDTH + AT_ANGLES + j]));
      }
      const float dt = softplus(widen(raw.dt) + dt_bias);
#pragma unroll
      for (int t = GROUP - 1; t >= 0; --t) {
        d_angle[i] += own[t];
        d_omega[warp_index()][t][lane] = shuffle(dt, t) * d_angle[i];
        omega[t] *= d_angle[i];
      }
      const float d_dt = scatter_sum<GROUP, 1>(omega);
      d.dt += d_dt + shuffle_xor(d_dt, GROUP);
      sync_block();
      for (int t = warp_index(); t < count; t += WARPS) {
        float sum = 0;
        EACH (w, WARPS) sum += w < heads ? d_omega[w][t][lane] : 0;
        if (j < K) d_theta_at(a, first + t, first_head * SLICES)[j] = sum;
      }
      sync_block();
    }
    d.gamma = scalars.gamma, d.log_alpha = d_decay + sum_from_here(scalars.decay);
    d_decay = shuffle(d.log_alpha, 0);
    if (writes && lane < count)
      d_bias += write_gates(a.d_proj + (first + lane) * WIDTH, head, raw, dt_bias, d);
  }

  d_bias = lane_sum(d_bias);
  if (writes && lane == 0) a.span_sums[job] = d_bias;
  EACH (i, OWN_ANGLES)
    if (writes && ends && begin == 0 && 32 * i + lane < K)
      a.d_first_angle[(index * H + head) * K + 32 * i + lane] = d_angle[i];
}
