// Brings one chunk of one head from memory into panels, for the tensor-core kernels.
//
// A chunk has 64 rows: 64 / R tokens, each with its R ranks. Warp w stages rows 16 w to 16 w + 15, with lane
// l on pair l of every row, so loads are whole lines and a lane needs only its own biases. Rotated q and k
// never leave the chip. With `decay` the running sum of log2(alpha) in the chunk, token s counts in the state
// at a later token t with the weight
//   2 ^ (decay_t - decay_s) * (gamma_s + carry_{s+1})  =  2 ^ (decay_t + source_s).
#pragma once
#include "scan/tensor/panels.cuh"
#include "scan/tensor/prepared.cuh"

static_assert(P == 64 && THREADS == 128 && 16 % R == 0);
constexpr int CHUNK = 64 / R, WARP_TOKENS = 16 / R;

// Below this a token has wiped the state anyway. The floor keeps differences of `decay` precise.
constexpr float LOG2_ALPHA_FLOOR = -64;

struct Chunk {
  Panel q[2], k[PANELS], v;  // two panels of q even where one would do: y passes through them as float32
  float decay[64], source[64], gamma[64];
  float warp_decay[4], warp_turn[4][TURNING][32];  // sums over each warp's tokens
};

// Calls visit(t, t < count) for each of a warp's tokens. Whole chunks get code of their own, with no tests.
template <class Visit>
DEVICE void each_token(int count, Visit visit) {
  if (count >= WARP_TOKENS)
    EACH (t, WARP_TOKENS) visit(t, true);
  else
    EACH (t, WARP_TOKENS) visit(t, t < count);
}

// This lane's pair of a head's 64 elements, from tokens that are STRIDE elements apart. Zero from `count` on.
template <int STRIDE>
DEVICE void load_pairs(u32 (&pairs)[WARP_TOKENS], const T* from, int count) {
  from += 2 * lane_index();
  each_token(count, [&](int t, bool real) {
    const T* at = from + t * STRIDE;
    pairs[t] = !real ? 0 : STRIDE % 2 ? at[0] | u32(at[1]) << 16 : *reinterpret_cast<const u32*>(at);
  });
}

template <int STRIDE>
DEVICE void store_pairs(T* to, const u32 (&pairs)[WARP_TOKENS], int count) {
  to += 2 * lane_index();
  each_token(count, [&](int t, bool real) {
    if (real && STRIDE % 2) to[t * STRIDE] = T(pairs[t]), to[t * STRIDE + 1] = T(pairs[t] >> 16);
    if (real && STRIDE % 2 == 0) *reinterpret_cast<u32*>(to + t * STRIDE) = pairs[t];
  });
}

DEVICE Floats<2> mimo_pair(const TensorArgs& a, int which, int head, int r) {
  if (!MIMO) return {1, 1};
  return reinterpret_cast<const Floats<2>*>(a.params + which + (head * R + r) * P)[lane_index()];
}

// One warp's part of a chunk, on its way from memory. Fetch it early; nothing waits until sum() is called.
struct Stager {
  const TensorArgs& a;
  const Row& row;
  const int head;
  Prepared bias[R];
  float dt_bias;

  u32 x[WARP_TOKENS];
  Prepared normed[16];
  float angle[WARP_TOKENS][TURNING];  // omega when fetched, the turn since the warp's first token when summed
  RawGates raw;                       // lane t has token t, up to the one after the warp's last
  Gates gates;
  float decay, weight;

  DEVICE Stager(const TensorArgs& a, const Row& row, int head) : a(a), row(row), head(head) {
    dt_bias = a.params[DT_BIAS + head];
    EACH (r, R)
      EACH (i, 2 * PANELS) {
        const float* from = a.params + (i < PANELS ? B_BIAS : C_BIAS) + (head * R + r) * N;
        const int j = i % PANELS * 32 + lane_index();
        bias[r][i] = pack(from[pair_index(j, 0)], from[pair_index(j, 1)]);
      }
  }

  // For the chunk that starts at token `begin` of the row: this warp's first token, and how many remain.
  DEVICE i64 first(int begin) const { return row.first + begin + warp_index() * WARP_TOKENS; }
  DEVICE int remaining(int begin) const { return row.length - begin - warp_index() * WARP_TOKENS; }

  // What only this block reads, and so comes from far away.
  DEVICE void fetch_own(int begin) {
    const T* token = a.proj + first(begin) * WIDTH;
    load_pairs<WIDTH>(x, token + AT_X + head * P, remaining(begin));
    raw = {};
    if (lane_index() <= WARP_TOKENS && lane_index() < remaining(begin))
      raw = load_gates(token + lane_index() * WIDTH, head);
  }

  // What all heads read, and so is likely in the cache.
  DEVICE void fetch_common(int begin) {
    const Prepared* words = prepared_at(a, first(begin), head / (H / G));
    const float* omega = omega_at(a, first(begin));
    each_token(remaining(begin), [&](int t, bool real) {
      EACH (r, R) normed[t * R + r] = real ? words[(t * G * R + r) * 32] : Prepared{};
      EACH (i, TURNING) angle[t][i] = real ? omega[(t * TURNING + i) * 32] : 0;
    });
  }

  // Running sums within the warp. A barrier must follow before stage().
  DEVICE void sum(Chunk& chunk, int begin) {
    const int lane = lane_index();
    gates = activate(raw, dt_bias);
    if (lane >= remaining(begin)) gates = {};
    weight = gates.gamma + shuffle(gates.carry, lane + 1);
    decay = at_least(gates.log_alpha * LOG2E, LOG2_ALPHA_FLOOR);
#pragma unroll
    for (int gap = 1; gap < WARP_TOKENS; gap *= 2) {
      const float before = shuffle(decay, lane - gap);
      if (lane >= gap) decay += before;
    }
    if (lane == WARP_TOKENS - 1) chunk.warp_decay[warp_index()] = decay;
    EACH (t, WARP_TOKENS) {
      const float dt = shuffle(gates.dt, t);
      EACH (i, TURNING) angle[t][i] = fmaf(angle[t][i], dt, t ? angle[t - 1][i] : 0);
    }
    EACH (i, TURNING) chunk.warp_turn[warp_index()][i][lane] = angle[WARP_TOKENS - 1][i];
  }

  // Fills the chunk, moves `theta` from its start to its end, and returns its whole decay. Afterwards `angle`
  // is each token's theta.
  template <bool QUERIES>
  DEVICE float stage(Chunk& chunk, float (&theta)[TURNING]) {
    const int lane = lane_index(), first_row = warp_index() * 16;
    Floats<2> scale[R];
    EACH (r, R) scale[r] = mimo_pair(a, MIMO_X, head, r);
    float total = 0, start[TURNING] = {};
    EACH (w, 4) {
      if (w == warp_index()) decay += total;
      total += chunk.warp_decay[w];
      EACH (i, TURNING) {
        if (w == warp_index()) start[i] = theta[i];
        theta[i] = wrap(theta[i] + chunk.warp_turn[w][i][lane]);
      }
    }
    if (lane < WARP_TOKENS)
      EACH (r, R) {
        chunk.decay[first_row + lane * R + r] = decay;
        chunk.source[first_row + lane * R + r] = fast_log2(weight) - decay;
        chunk.gamma[first_row + lane * R + r] = gates.gamma;
      }

    float sin[TURNING], cos[TURNING];
    EACH (quad, 4) {
      u32 words[2 * PANELS][4], values[4];
      EACH (e, 4) {
        const int at = 4 * quad + e, t = at / R, r = at % R;
        if (r == 0)
          EACH (i, TURNING) fast_sincos(angle[t][i] += start[i], sin[i], cos[i]);
        EACH (i, 2 * PANELS) {
          const int panel = i % PANELS;
          words[i][e] = add_packed(normed[at][i], bias[r][i]);
          if (panel < TURNING) {
            float u = low(words[i][e]), w = high(words[i][e]);
            turn(u, w, sin[panel % TURNING], cos[panel % TURNING]);
            words[i][e] = pack(u, w);
          }
        }
        values[e] = MIMO ? pack(low(x[t]) * scale[r][0], high(x[t]) * scale[r][1]) : x[t];
      }
      EACH (i, (QUERIES ? 2 : 1) * PANELS)
        (i < PANELS ? chunk.k : chunk.q)[i % PANELS].store_rows(4 * quad, words[i]);
      chunk.v.store_rows(4 * quad, values);
    }
    return total;
  }
};

enum Others { EARLIER, LATER };

// An element of a product of the chunk's rows with its rows.
struct Place {
  float decay;     // 2 ^ (row_exponent + column_exponent) if the column's token is one of the OTHERS, else 0
  bool own_token;  // the column's token is the row's
  bool diagonal;
};

// Makes left operands of such products. weigh(j, i, e, place, values) gives each one's value at a Result's
// at[j][2 * i + e]. It is not called where whole blocks of columns lie on the other side, which are zero.
template <Others OTHERS, int COUNT, class Weigh>
DEVICE void weigh_products(Left (&left)[COUNT], const float (&row_exponent)[2], const float* column_exponents,
                           Weigh weigh) {
  EACH (block, 4) {
    // Whole blocks of 16 columns lie before the warp's rows, or after them. Only one needs a mask.
    const auto fill = [&](bool masked) {
#pragma unroll
      for (int j = 2 * block; j < 2 * block + 2; ++j) {
        const Floats<2> exponent = reinterpret_cast<const Floats<2>*>(column_exponents)[result_pair(j)];
        EACH (i, 2) {
          float values[2][COUNT] = {};
          const bool corner = masked && j % 2 == i;  // of 8 x 8, on the diagonal
          EACH (e, 2) {
            const int row = lane_index() / 4, column = 2 * result_pair(0) + e;
            if (masked && (OTHERS == EARLIER ? j % 2 > i : j % 2 < i)) continue;
            const bool other = !corner || (OTHERS == EARLIER ? column / R < row / R : column / R > row / R);
            const float decay = fast_exp2(row_exponent[i] + exponent[e]);
            weigh(j, i, e, Place{other ? decay : 0, corner && column / R == row / R, corner && column == row},
                  values[e]);
          }
          EACH (which, COUNT) left[which].word(j, i) = pack(values[0][which], values[1][which]);
        }
      }
    };
    if (OTHERS == EARLIER ? block < warp_index() : block > warp_index())
      fill(false);
    else if (block == warp_index())
      fill(true);
    else
      EACH (which, COUNT)
        EACH (e, 4) left[which].step[block][e] = 0;
  }
}
