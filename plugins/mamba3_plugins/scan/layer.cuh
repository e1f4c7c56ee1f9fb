// What all scan kernels share: their arguments, the layouts of one layer, and the maths of one token.
//
// Compile-time sizes: H heads, P head width, N state size, G groups, R rank, K angles. For each head,
//   S_t = alpha_t (S_{t-1} + carry_t U_{t-1}) + gamma_t U_t,   U_t = sum_r v_r (x) k_r,   y_r = S_t q_r + D
//   v_r.
//
// MAMBA2 selects the case lambda = 1, with no norm, rotation or gate. There dt is the sum of the dt and A
// elements of `proj`, which keeps twice the digits of one, and the place of dt_bias holds A.
#pragma once
#include "cuda/common.cuh"

// A pool's tag, "M3POOL1" to "M3POOL3", says what it keeps for each head in `ssm`.
constexpr i64 PLAIN_POOL = 0x314c4f4f50334d;  // S
constexpr i64 RING_POOL = 0x324c4f4f50334d;   // S and a ring: see ring.cuh
constexpr i64 HALF_POOL = 0x334c4f4f50334d;   // the same, with S in f16

// One layer's state for `capacity` streams.
struct Pool {
  i64 tag;
  i64 capacity;
  float* angle;  // (capacity, H, K)
  float* ssm;    // (capacity, H, P, N), if the pool is plain
  float* k;      // (capacity, R, H, N)
  float* v;      // (capacity, H, P)
};

// What every scan kernel is told: the layer's input, and how that divides into rows.
struct LayerArgs {
  const T* proj;        // (tokens, WIDTH), in_proj's output
  const float* params;  // see the offsets below
  const int* lengths;   // (batch), or null for `time`
  const int* starts;    // (batch + 1) first tokens of packed rows, or null for rows `time` apart
  i64 batch;
  i64 time;  // tokens a row; for packed rows, tokens in all
};

// For kernels that use the state. In the backward pass the pool is a copy of the incoming state.
struct PoolArgs : LayerArgs {
  const int* slots;   // (batch), or null for slot = row
  const Pool* table;  // the pool, described in device memory; or null, and then these are its fields:
  i64 tag, capacity;  // a tag of zero means a plain pool
  float *angle, *ssm, *k, *v;
  i64 stateless;  // not for the step: there is no pool, so rows start from zeros, and their state is dropped
};

// Offsets in a token of `proj`.
constexpr int AT_Z = 0, AT_X = H * P, AT_B = 2 * H * P, AT_C = AT_B + R * G * N, AT_DT = AT_C + R * G * N;
constexpr int AT_A = AT_DT + H, AT_TRAP = AT_A + H, AT_ANGLES = AT_TRAP + H, WIDTH = AT_ANGLES + K;

// Offsets in `params`, as in LayerShape.parameters.
constexpr int B_BIAS = 0, C_BIAS = H * R * N, B_NORM = 2 * H * R * N, C_NORM = B_NORM + N;
constexpr int MIMO_SIZE = MIMO ? H * R * P : 0;
constexpr int MIMO_X = C_NORM + N, MIMO_Z = MIMO_X + MIMO_SIZE, MIMO_O = MIMO_Z + MIMO_SIZE;
constexpr int Y_NORM = MIMO_O + MIMO_SIZE, DT_BIAS = Y_NORM + (OUT_NORM ? H * P : 0), SKIP = DT_BIAS + H;

constexpr float PI = 3.14159265358979f, LOG2E = 1.44269504088896f;

DEVICE float mimo(const LayerArgs& a, int which, int head, int r, int p) {
  return MIMO ? a.params[which + (head * R + r) * P + p] : 1.0f;
}

// Where in the state dimension the two halves of pair j lie.
DEVICE int pair_index(int j, int half) { return MIMO ? j + half * (N / 2) : 2 * j + half; }

// What the RMS norm multiplies B or C by, from a lane's share of the sum of squares.
template <int LANES = 32>
DEVICE float norm_scale(float squares) {
  return MAMBA2 ? 1 : inverse_sqrt(lane_sum<LANES>(squares) / N + NORM_EPS);
}

DEVICE void rotate(float& u, float& w, float sin, float cos) {
  const float turned = u * cos - w * sin;
  w = u * sin + w * cos;
  u = turned;
}

// To [-pi, pi]. Two pi is split in two floats, so that wrapping adds no bias of its own.
DEVICE float wrap(float angle) {
  const float turns = rintf(angle * (0.5f / PI));
  return fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle));
}

// One head's scalars for one token, as `proj` holds them and as the recurrence uses them.
struct RawGates {
  T dt, a, trap;
};
struct Gates {
  float dt, log_alpha, gamma, carry;
};

DEVICE RawGates load_gates(const T* token, int head) {
  return {token[AT_DT + head], token[AT_A + head], token[AT_TRAP + head]};
}

DEVICE float a_magnitude(float x) {
  return SOFTPLUS ? softplus(x) : x >= 0 ? 1.0f + x : fast_divide(1.0f, 1.0f - x);
}

DEVICE Gates activate(RawGates raw, float dt_bias) {
  if (MAMBA2) {
    const float dt = widen(raw.dt) + widen(raw.a);
    return {dt, dt * dt_bias, dt, 0};
  }
  const float dt = softplus(widen(raw.dt) + dt_bias), lambda = sigmoid(widen(raw.trap));
  return {dt, -at_least(a_magnitude(widen(raw.a)), A_FLOOR) * dt, lambda * dt, (1.0f - lambda) * dt};
}

// The tokens of one row. `span` counts its padding too.
struct Extent {
  i64 first;
  int length, span;
  bool sound;
};

DEVICE Extent find_extent(const LayerArgs& a, i64 row) {
  const int length = a.lengths ? a.lengths[row] : int(a.time);
  if (a.starts) {
    const int first = a.starts[row], end = a.starts[row + 1];
    if (first < 0 || end < first || end > a.time) return {0, 0, 0, false};
    return {first, end - first, end - first, true};
  }
  const bool sound = u32(length) <= u32(a.time);
  return {row * a.time, sound ? length : 0, int(a.time), sound};
}

// One head of one row: its tokens and its state. A row whose length, slot or pool is unsound gets length 0,
// so that it touches no state, and NaN for output.
struct Row : Extent {
  float *angle, *ssm, *k, *v;  // k's ranks are H * N apart
  bool has_ring, half, stateless;

  DEVICE u16* halves() const { return reinterpret_cast<u16*>(ssm); }
  DEVICE int ssm_floats() const { return !has_ring ? P * N : CEIL_DIV(P * N, 64) * (half ? 32 : 64); }
  DEVICE u32 steps() const { return has_ring ? as_bits(ssm[ssm_floats()]) : 0; }  // a Ring's first field
};

// Element `index` of S in f16. Rounded to nearest, a slow head would stall, since what it adds between two
// writes is under half a unit in the last place. So the threshold moves by the golden ratio at each write.
DEVICE u16 dithered(float x, int index, u32 steps) {
  const u32 threshold = (steps / RING * 0x9e3779b9 + index * 0x85ebca6b) >> 19;
  return float_to_f16(x != x ? x : as_float((as_bits(x) + threshold) & ~0x1fffu));
}

template <bool MAY_BE_STATELESS = true>
DEVICE Row find_row(const PoolArgs& a, i64 row, int head) {
  const Pool pool =
      a.table ? *a.table : Pool{a.tag ? a.tag : PLAIN_POOL, a.capacity, a.angle, a.ssm, a.k, a.v};
  i64 slot = a.slots ? a.slots[row] : row;
  Row found = {find_extent(a, row)};
  found.half = pool.tag == HALF_POOL, found.has_ring = found.half || pool.tag == RING_POOL;
  found.stateless = MAY_BE_STATELESS && a.stateless;
  if (!found.stateless &&
      (!(found.has_ring || pool.tag == PLAIN_POOL) || slot < 0 || slot >= pool.capacity)) {
    found.sound = found.sound && found.length == 0;
    found.length = slot = 0;
  }
  const i64 at = slot * H + head;
  found.angle = pool.angle + at * K, found.v = pool.v + at * P, found.k = pool.k + (slot * R * H + head) * N;
  found.ssm = pool.ssm + at * (found.ssm_floats() + (found.has_ring ? RING_FLOATS : 0));
  return found;
}

// Fills the output of the padding among tokens [begin, end) of a row.
DEVICE void fill_padding(T* out, const Row& row, int head, int begin, int end) {
  const T fill = narrow(row.sound ? 0.0f : as_float(0x7fc00000));
  for (int t = (begin > row.length ? begin : row.length) + warp_index(); t < end; t += THREADS / 32)
    for (int p = lane_index(); p < P; p += 32) out[((row.first + t) * H + head) * P + p] = fill;
}
