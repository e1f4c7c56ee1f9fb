// One Mamba-3 layer's scan, from in_proj's output to out_proj's input, with its state updated in place.
//
// H heads, P head width, N state size, G groups, R rank, K angles, all known only at run time. For each head,
//   S_t = alpha_t (S_{t-1} + carry_t U_{t-1}) + gamma_t U_t,    U_t = sum_r v_r (x) k_r,
//   y_r = S_t q_r + D v_r.
//
// A first pass computes what a token's heads share. Then each head of each row runs on one thread: token by
// token if the row is short, and otherwise in chunks, as gated linear attention. Padding is never read.
#pragma once
#include "matrix.h"
#include "tasks.h"

namespace mamba3::cpu {

// A layer's sizes, and the layouts that follow from them, as in LayerShape.
struct Layer {
  i64 H, P, N, K, G, R;
  bool mimo, out_norm, softplus;
  float a_floor, norm_eps;

  // Offsets in a token of `proj`, after z at 0. C follows B.
  i64 at_x = H * P, at_b = 2 * H * P, at_dt = at_b + 2 * R * G * N, at_a = at_dt + H, at_trap = at_a + H;
  i64 at_angles = at_trap + H, width = at_angles + K;
  // Offsets in `params`, after B's bias at 0. C's bias follows B's, as does its norm's weight.
  i64 b_norm = 2 * H * R * N, mimo_size = mimo ? H * R * P : 0;
  i64 mimo_x = b_norm + 2 * N, mimo_z = mimo_x + mimo_size, mimo_o = mimo_z + mimo_size;
  i64 y_norm = mimo_o + mimo_size, dt_bias = y_norm + (out_norm ? H * P : 0), skip = dt_bias + H;
  i64 parameters = skip + H;
  // Offsets in a prepared token, after the normalised B and C at 0, as (2, R, G, padded N).
  i64 turn = 2 * R * G * padded(N), dt = turn + padded(K), alpha = dt + padded(H), gamma = alpha + padded(H);
  i64 carry = gamma + padded(H), prepared_width = carry + padded(H);
};

// One layer's state for `capacity` rows: a row of the graph's `pools` input.
struct Pool {
  i64 tag, capacity;
  float* angle;  // (capacity, H, K)
  float* ssm;    // (capacity, H, P, N)
  float* k;      // (capacity, R, H, N)
  float* v;      // (capacity, H, P)
};
constexpr i64 PLAIN_POOL = 0x314c4f4f50334d;  // "M3POOL1"

// The caller has checked that lengths are from 0 to time, and that rows with tokens have different slots.
struct Scan {
  const float* proj;            // (batch, time, width)
  const float* params;          // (parameters)
  const std::int32_t* slots;    // (batch)
  const std::int32_t* lengths;  // (batch)
  Pool pool;
  float* out;  // (batch, time, H P), zero for padding
  i64 batch, time;
};

inline void prepare(const Layer& l, const float* params, const float* token, float* prepared) {
  for (i64 i = 0; i < 2 * l.R * l.G; ++i) {
    const float *from = token + l.at_b + i * l.N, *weight = params + l.b_norm + (i < l.R * l.G ? 0 : l.N);
    const float scale = norm_scale(from, l.N, l.norm_eps);
    for (i64 n = 0; n < l.N; n += LANES)
      store(prepared + i * padded(l.N) + n, load(from + n, l.N - n) * scale * load(weight + n, l.N - n));
  }
  for (i64 j = 0; j < l.K; j += LANES)
    store(prepared + l.turn + j, PI * tanh(load(token + l.at_angles + j, l.K - j)));
  for (i64 h = 0, left = l.H; left > 0; h += LANES, left -= LANES) {
    const Floats dt = softplus(load(token + l.at_dt + h, left) + load(params + l.dt_bias + h, left));
    const Floats a = load(token + l.at_a + h, left), trap = load(token + l.at_trap + h, left);
    const Floats rate = l.softplus ? softplus(a) : a >= 0.f ? 1.f + a : 1.f / (1.f - a);
    store(prepared + l.dt + h, dt);
    store(prepared + l.alpha + h, exp(-at_least(rate, l.a_floor) * dt));
    store(prepared + l.gamma + h, sigmoid(trap) * dt);
    store(prepared + l.carry + h, sigmoid(-trap) * dt);
  }
}

// Below this many tokens, transposing S into a chunk's layout and back costs more than chunks save.
constexpr i64 SHORT_ROW = 8;
// Tokens times ranks in a chunk. Work within a chunk grows with it, and passes over S shrink.
constexpr i64 CHUNK_ROWS = most(16, 2 * LANES);

// How far ahead a step fetches S, which has left the cache since the last step unless the model is small.
constexpr int PREFETCH_BYTES = 2048;

// A thread's working memory. Rows are tokens times ranks, and are padded with zeros to whole vectors.
struct Workspace {
  Workspace(const Layer& l, bool chunked) : tokens(most(1, CHUNK_ROWS / l.R)) {
    const i64 rows = l.R * most(2, chunked ? tokens : 0), n = padded(l.N), p = padded(l.P), m = padded(rows);
    const i64 for_chunks = chunked ? l.N * (p + m) + (rows + 1) * m : 0;
    float* next = task_scratch.reserve(padded(l.K) + 2 * rows * (n + p) + for_chunks);
    const auto take = [&](i64 height, i64 width) {
      return Output{std::exchange(next, next + height * width), width};
    };
    angle = take(1, padded(l.K)).data;
    k = take(rows, n), q = take(rows, n), v = take(rows, p), y = take(rows, p);
    if (chunked) s = take(l.N, p), k_across = take(l.N, m), scores = take(rows, m), kept = take(1, m).data;
  }

  i64 tokens;  // in a chunk
  float *angle, *kept = nullptr;
  Output k, q, v, y;
  Output s = {}, k_across = {}, scores = {};  // S and k transposed, and q k'
};

// One head of one row.
class Head {
 public:
  Head(const Layer& l, const Scan& call, const float* prepared, const Workspace& w, i64 row, i64 head)
      : l(l),
        w(w),
        params(call.params),
        head(head),
        group(head / (l.H / l.G)),
        proj{call.proj + row * call.time * l.width, l.width},
        prepared{prepared + row * call.time * l.prepared_width, l.prepared_width},
        out{call.out + (row * call.time * l.H + head) * l.P, l.H * l.P} {
    const i64 slot = call.slots[row], at = slot * l.H + head;
    angle = call.pool.angle + at * l.K, last_x = call.pool.v + at * l.P;
    ssm = {call.pool.ssm + at * l.P * l.N, l.N};
    last_k = {call.pool.k + (slot * l.R * l.H + head) * l.N, l.H * l.N};
  }

  void run(i64 length) {
    for (i64 j = 0; j < l.K; j += LANES) store(w.angle + j, load(angle + j, l.K - j));
    if (length >= SHORT_ROW)
      chunks(length);
    else
      for (i64 t = 0; t < length; ++t) step(t);
    for (i64 j = 0; j < l.K; j += LANES) store(angle + j, load(w.angle + j), l.K - j);
  }

 private:
  // The recurrence itself. The previous token's update and this one's are one product, of depth 2 R.
  void step(i64 t) {
    const float alpha = gate(t, l.alpha);
    recall(alpha * gate(t, l.carry));
    keys(t, w.k.from(l.R), w.q);
    values(x(t), gate(t, l.gamma), w.v.from(l.R));
    if (l.R == 1) {
      update_and_read(alpha);
    } else {
      multiply({ssm, transposed(w.v), w.k, l.P, l.N, 2 * l.R, true, alpha});
      dots<float>({w.y, w.q, ssm, l.R, l.P, l.N});
    }
    finish(t, w.y);
    remember(t, w.k.from(l.R));
  }

  // The step's two products for rank 1, in one pass over S, since a tile of depth 2 is mostly overhead.
  void update_and_read(float alpha) {
    const i64 P = l.P, N = l.N;
    const float *k0 = w.k[0], *k1 = w.k[1], *q = w.q[0], *v0 = w.v[0], *v1 = w.v[1];
    float* s = ssm.data;
    for (i64 first = 0; first < P; first += LANES) {
      Floats reads[LANES];
      UNROLL for (int i = 0; i < LANES; ++i) reads[i] = Floats{};
      for (i64 p = first; p < least(P, first + LANES); ++p, s += N) {
        const float before = v0[p], now = v1[p];
        const auto update = [&](i64 n, i64 count, Floats& read) __attribute__((always_inline)) {
          const Floats next = load(s + n, count) * alpha + load(k0 + n) * before + load(k1 + n) * now;
          store(s + n, next, count);
          read += next * load(q + n);
        };
        Floats even = {}, odd = {};
        i64 n = 0;
        for (; n + 2 * LANES <= N; n += 2 * LANES) {
          prefetch(s + n, PREFETCH_BYTES);
          update(n, LANES, even), update(n + LANES, LANES, odd);
        }
        for (; n < N; n += LANES) update(n, N - n, even);
        reads[p - first] = even + odd;
      }
      store(w.y[0] + first, sums(reads));
    }
  }

  // A token's update enters S with all the weight that it will get: its gamma, and the next token's carry.
  void chunks(i64 length) {
    const i64 p = padded(l.P);
    transpose<float>(w.s, ssm, l.P, l.N, p);
    recall(gate(0, l.carry));
    multiply({w.s, transposed(w.k), w.v, l.N, p, l.R, true});
    for (i64 first = 0; first < length; first += w.tokens) {
      const i64 count = least(w.tokens, length - first), rows = count * l.R;
      for (i64 i = 0; i < count; ++i) {
        keys(first + i, w.k.from(i * l.R), w.q.from(i * l.R));
        values(x(first + i), 1, w.v.from(i * l.R));
      }
      transpose<float>(w.k_across, w.k, rows, l.N, padded(rows));
      multiply({w.scores, plain(w.q), w.k_across, rows, padded(rows), l.N});
      weigh(first, count, length);
      multiply({w.y, plain(w.q), w.s, rows, p, l.N});
      float decay = 1;
      for (i64 i = 0; i < count; ++i) {
        decay *= gate(first + i, l.alpha);
        scale(w.y[i * l.R], l.R * p, decay);
      }
      multiply({w.y, plain(w.scores), w.v, rows, p, rows, true});
      for (i64 i = 0; i < count; ++i) finish(first + i, w.y.from(i * l.R));
      for (i64 i = 0; i < rows; ++i) scale(w.v[i], p, w.kept[i]);
      multiply({w.s, plain(w.k_across), w.v, l.N, p, rows, true, decay});
    }
    remember(length - 1, w.k.from((length - 1) % w.tokens * l.R));
    transpose<float>(ssm, w.s, l.N, l.P, l.N);
  }

  // Multiplies each score by the weight that its key's token has at its query's, and leaves in `kept` the
  // weights at the chunk's end. Decays are multiplied up, so nothing can overflow or cancel.
  void weigh(i64 first, i64 count, i64 length) {
    for (i64 column = 0; column < count * l.R; column += LANES) {
      Floats weights = {};
      for (i64 i = 0, t = first; i < count; ++i, ++t) {
        const Ints rank = lane_numbers() + std::int32_t(column - i * l.R);
        const Ints own = (rank >= 0) & (rank < std::int32_t(l.R));
        weights = own ? splat(gate(t, l.gamma)) : weights * gate(t, l.alpha);
        for (i64 row = i * l.R; row < (i + 1) * l.R; ++row)
          store(w.scores[row] + column, load(w.scores[row] + column) * weights);
        if (t + 1 < length) weights = own ? weights + gate(t + 1, l.carry) : weights;
      }
      store(w.kept + column, weights);
    }
  }

  // Advances the angles, and gives the token's k and q, each (R, N).
  void keys(i64 t, Output k, Output q) {
    const i64 N = l.N, R = l.R, K = l.K;
    const auto row = [&](i64 i) { return i < R ? k[i] : q[i - R]; };
    for (i64 i = 0; i < 2 * R; ++i) {
      const float* normed = prepared[t] + (i * l.G + group) * padded(N);
      const float* bias = params + (i < R ? head * R + i : (l.H + head) * R + i - R) * N;
      float* to = row(i);
      for (i64 n = 0; n < N; n += LANES) store(to + n, load(normed + n) + load(bias + n, N - n));
    }
    for (i64 j = 0; j < K; j += LANES) {
      const Floats theta = wrap(load(w.angle + j) + load(prepared[t] + l.turn + j) * gate(t, l.dt));
      store(w.angle + j, theta);
      const Rotation by = rotation(theta);
      for (i64 i = 0; i < 2 * R; ++i) {
        if (l.mimo) {
          rotate_halves(row(i) + j, row(i) + j + N / 2, by, first_lanes(K - j));
        } else {
          rotate_neighbours<0>(row(i) + 2 * j, by);
          if (2 * j + LANES < 2 * K) rotate_neighbours<1>(row(i) + 2 * j + LANES, by);
        }
      }
    }
  }

  // MIMO turns pairs (j, j + N/2). Lanes past the last pair may lie in another row, and are put back as
  // found.
  static INLINE void rotate_halves(float* first, float* second, Rotation by, Ints turning) {
    const Floats a = load(first), b = load(second);
    store(first, turning ? a * by.cos - b * by.sin : a);
    store(second, turning ? a * by.sin + b * by.cos : b);
  }

  // SISO turns pairs (2j, 2j + 1). Past the last pair the angle is zero.
  template <int HALF>
  static INLINE void rotate_neighbours(float* pairs, Rotation by) {
    const Floats a = load(pairs);
    store(pairs, a * shuffle<interleaved<HALF>>(by.cos, by.cos) +
                     shuffle<partner<1>>(a, a) * shuffle<interleaved<HALF>>(-by.sin, by.sin));
  }

  // The (R, P) values of an x, times a weight.
  void values(const float* x, float weight, Output v) {
    for (i64 r = 0; r < l.R; ++r)
      for (i64 p = 0, P = l.P; p < P; p += LANES)
        store(v[r] + p, load(x + p, P - p) * mimo(l.mimo_x, r, p) * weight);
  }

  // From S q to the layer's output: the skip connection, the norm, the gate and the sum over ranks.
  void finish(i64 t, Output y) {
    const i64 P = l.P;
    const float *own_x = x(t), *z = proj[t] + head * P, skip = params[l.skip + head];
    for (i64 r = 0; r < l.R; ++r) {
      for (i64 p = 0; p < P; p += LANES)
        store(y[r] + p, load(y[r] + p) + load(own_x + p, P - p) * mimo(l.mimo_x, r, p) * skip);
      if (!l.out_norm) continue;
      const float *weight = params + l.y_norm + head * P, factor = norm_scale(y[r], P, l.norm_eps);
      for (i64 p = 0; p < P; p += LANES) store(y[r] + p, load(y[r] + p) * factor * load(weight + p, P - p));
    }
    for (i64 p = 0; p < P; p += LANES) {
      Floats total = {};
      for (i64 r = 0; r < l.R; ++r)
        total += load(y[r] + p) * silu(load(z + p, P - p) * mimo(l.mimo_z, r, p)) * mimo(l.mimo_o, r, p);
      store(out[t] + p, total, P - p);
    }
  }

  // Puts the k and weighted v of the token before this call or step in the workspace's first R rows.
  void recall(float weight) {
    for (i64 r = 0; r < l.R; ++r)
      for (i64 n = 0, N = l.N; n < N; n += LANES) store(w.k[r] + n, load(last_k[r] + n, N - n));
    values(last_x, weight, w.v);
  }

  void remember(i64 t, Input k) {
    for (i64 r = 0; r < l.R; ++r) std::memcpy(last_k[r], k[r], l.N * sizeof(float));
    std::memcpy(last_x, x(t), l.P * sizeof(float));
  }

  static INLINE void scale(float* values, i64 count, float factor) {
    for (i64 i = 0; i < count; i += LANES) store(values + i, load(values + i) * factor);
  }

  INLINE Floats mimo(i64 which, i64 r, i64 p) const {
    return l.mimo ? load(params + which + (head * l.R + r) * l.P + p, l.P - p) : splat(1);
  }
  INLINE float gate(i64 t, i64 which) const { return prepared[t][which + head]; }
  INLINE const float* x(i64 t) const { return proj[t] + l.at_x + head * l.P; }

  const Layer& l;
  const Workspace& w;
  const float* params;
  const i64 head, group;
  const Input proj, prepared;
  const Output out;
  float *angle, *last_x;  // the state, with the next two
  Output ssm, last_k;
};

inline void scan(const Layer& l, const Scan& call, const Threads& threads) {
  const i64 tokens = call.batch * call.time, inner = l.H * l.P;
  if (tokens == 0) return;
  float* prepared = scan_scratch.reserve(tokens * l.prepared_width);
  share(threads, tokens, 8 * l.prepared_width, [&](i64 begin, i64 end) {
    for (i64 i = begin; i < end; ++i) {
      if (i % call.time < call.lengths[i / call.time])
        prepare(l, call.params, call.proj + i * l.width, prepared + i * l.prepared_width);
      else
        std::memset(call.out + i * inner, 0, inner * sizeof(float));
    }
  });
  share(threads, call.batch * l.H, call.time * l.R * 4 * l.P * l.N, [&](i64 begin, i64 end) {
    const Workspace workspace(l, call.time >= SHORT_ROW);
    for (i64 i = begin; i < end; ++i)
      if (const i64 length = call.lengths[i / l.H])
        Head(l, call, prepared, workspace, i / l.H, i % l.H).run(length);
  });
}

}  // namespace mamba3::cpu
