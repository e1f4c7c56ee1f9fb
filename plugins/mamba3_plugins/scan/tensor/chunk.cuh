// Brings one chunk of one head from memory into panels, for the tensor-core kernels.
//
// A chunk has 64 rows: 64 / R tokens, each with its R ranks. Warp w stages rows 16 w to 16 w + 15, with each
// lane on one pair of columns (see Lanes), so loads are whole lines and a lane needs only its own biases.
// Rotated q and k never leave the chip. With `decay` the running sum of log2(alpha) in the chunk, token s
// counts in the state at a later token t with the weight
//   2 ^ (decay_t - decay_s) * (gamma_s + carry_{s+1})  =  2 ^ (decay_t + source_s).
#pragma once
#include "scan/tensor/prepared.cuh"

constexpr int CHUNK = 64 / R, WARP_TOKENS = 16 / R;

// Below this a token has wiped the state anyway. The floor keeps differences of `decay` precise.
constexpr float LOG2_ALPHA_FLOOR = -64;

using Keys = Panel<64, TILE_N>[PANELS];
using Values = Panel<64, TILE_P>;

// What the slices of a head have in common. The block's first group of warps writes it.
struct Chunk {
  Keys k;
  Exponent columns[64];               // each row's `source` or, backwards in time, its `decay`
  float warp_angle[4][ROTATING][32];  // sums over each warp's tokens
  Exponent warp_decay[4];
};
DEVICE bool writes_chunk() { return THREADS == 128 || warp_index() < 4; }

// Calls visit(t, real) for each of a lane's tokens, of which the warp has `count` real ones. Whole chunks get
// code of their own, with no tests.
template <class Layout>
DEVICE void each_token(int count, auto visit) {
  if (count >= WARP_TOKENS)
    EACH (t, Layout::TOKENS) visit(t, true);
  else
    EACH (t, Layout::TOKENS) visit(t, t < count - Layout::token());
}

// A lane's part of a warp's tokens, in a tensor with a head's width, such as x or z.
using ValuePairs = Pair[ValueLanes::TOKENS];

// From a head's first element in the warp's first token, in tokens that are STRIDE elements apart. Padding
// and tokens from `count` on are zero.
template <int STRIDE>
DEVICE void load_pairs(ValuePairs& pairs, const T* from, int count) {
  from += ValueLanes::token() * STRIDE + value_column();
  each_token<ValueLanes>(count, [&](int t, bool real) {
    const T* at = from + t * STRIDE;
    pairs[t] = !real || !has_column(value_column()) ? Pair{}
               : STRIDE % 2                         ? pair_of_elements(at[0], at[1])
                                                    : *reinterpret_cast<const Pair*>(at);
  });
}

template <int STRIDE>
DEVICE void store_pairs(T* to, const ValuePairs& pairs, int count) {
  to += ValueLanes::token() * STRIDE + value_column();
  if (!has_column(value_column())) return;
  each_token<ValueLanes>(count, [&](int t, bool real) {
    if (real && STRIDE % 2)
      EACH (e, 2) to[t * STRIDE + e] = element_of(pairs[t], e);
    if (real && STRIDE % 2 == 0) *reinterpret_cast<Pair*>(to + t * STRIDE) = pairs[t];
  });
}

// This lane's pair of a parameter that has a head's width.
DEVICE Floats<2> parameter_pair(const LayerArgs& a, int first) {
  return has_column(value_column()) ? *reinterpret_cast<const Floats<2>*>(a.params + first + value_column())
                                    : Floats<2>{};
}
DEVICE Floats<2> mimo_pair(const LayerArgs& a, int which, int head, int r) {
  return MIMO ? parameter_pair(a, which + (head * R + r) * P) : Floats<2>{1, 1};
}

// One warp's part of a chunk, on its way from memory. Nothing waits for a fetch until its result is used, so
// kernels fetch as early as their registers allow. Then come sum(), a barrier, advance() and the
// stages.
struct Stager {
  static constexpr int TOKENS = KeyLanes::TOKENS, PAIRS = KeyLanes::PAIRS;
  // Wide float32 keys would take too many registers to hold through other work.
  static constexpr bool LATE_KEYS = sizeof(Prepared) * KeyLanes::ROWS * PARTS > 256;

  const TensorArgs& a;
  const Row& row;
  const int head;
  Prepared bias[R];
  Floats<2> value_scale[R];
  float dt_bias;

  ValuePairs x;
  Prepared normed[KeyLanes::ROWS];
  float angle[TOKENS]
             [ROTATING];  // omega when fetched, then the angle since the lane's first token, then theta
  float earlier_angle;    // by the warp's tokens before the lane's
  RawGates raw;           // lane t has token t, up to the one after the warp's last
  Gates gates;
  Exponent decay, source;

  DEVICE Stager(const TensorArgs& a, const Row& row, int head) : a(a), row(row), head(head) {
    dt_bias = a.params[DT_BIAS + head];
    EACH (r, R) value_scale[r] = mimo_pair(a, MIMO_X, head, r);
    EACH (r, R)
      EACH (i, 2 * PANELS) {
        const Floats<2> pair =
            load_pair(a.params + (i < PANELS ? B_BIAS : C_BIAS) + (head * R + r) * N, key_pair(i % PANELS));
        bias[r][i] = pair_of(pair[0], pair[1]);
      }
  }

  // For the chunk that starts at token `begin` of the row: this warp's first token, and how many remain.
  DEVICE i64 first(int begin) const { return row.first + begin + group_warp() * WARP_TOKENS; }
  DEVICE int remaining(int begin) const { return row.length - begin - group_warp() * WARP_TOKENS; }

  // Only this block reads these two, so they come from device memory.
  DEVICE void fetch_values(int begin) {
    load_pairs<WIDTH>(x, a.proj + first(begin) * WIDTH + AT_X + head * P, remaining(begin));
  }
  DEVICE void fetch_gates(int begin) {
    raw = {};
    if (lane_index() <= WARP_TOKENS && lane_index() < remaining(begin))
      raw = load_gates(a.proj + (first(begin) + lane_index()) * WIDTH, head);
  }

  // All heads read these, so they are likely in the cache.
  template <bool KEYS = !LATE_KEYS, bool ANGLES = true>
  DEVICE void fetch_common(int begin) {
    const Prepared* pairs = prepared_at(a, first(begin) + KeyLanes::token(), head / (H / G));
    const float* omega = omega_at(a, first(begin) + KeyLanes::token());
    each_token<KeyLanes>(remaining(begin), [&](int t, bool real) {
      if (KEYS)
        EACH (r, R) normed[t * R + r] = real ? pairs[(t * G * R + r) * PAIRS] : Prepared{};
      if (ANGLES)
        EACH (i, ROTATING) angle[t][i] = real ? omega[(t * ROTATING + i) * PAIRS] : 0;
    });
  }

  DEVICE void fetch(int begin) { fetch_values(begin), fetch_gates(begin), fetch_common(begin); }

  // Running sums within the warp.
  DEVICE void sum(Chunk& chunk, int begin) {
    if (LATE_KEYS) fetch_common<true, false>(begin);
    const int lane = lane_index();
    gates = activate(raw, dt_bias);
    if (lane >= remaining(begin)) gates = {};
    source = logarithm(gates.gamma + shuffle(gates.carry, lane + 1));
    decay = Exponent::of(at_least(gates.log_alpha * LOG2E, LOG2_ALPHA_FLOOR));
#pragma unroll
    for (int gap = 1; gap < WARP_TOKENS; gap *= 2) {
      const Exponent before = shuffle(decay, lane - gap);
      if (lane >= gap) decay = decay + before;
    }
    if (lane == WARP_TOKENS - 1 && writes_chunk()) chunk.warp_decay[group_warp()] = decay;
    EACH (t, TOKENS) {
      const float dt = shuffle(gates.dt, KeyLanes::token() + t);
      EACH (i, ROTATING) angle[t][i] = fmaf(angle[t][i], dt, t ? angle[t - 1][i] : 0);
    }
    earlier_angle = 0;
    EACH (i, 32 / PAIRS - 1) {
      const float turn = shuffle(angle[TOKENS - 1][0], i * PAIRS + KeyLanes::pair());
      if (i < lane / PAIRS) earlier_angle += turn;
    }
    if (!writes_chunk()) return;
    EACH (i, ROTATING)
      chunk.warp_angle[group_warp()][i][lane] =
          PAIRS < 32 ? earlier_angle + angle[TOKENS - 1][i] : angle[TOKENS - 1][i];
  }

  // Writes the chunk's weights, moves `theta` from its start to its end, and returns its whole decay.
  template <Others OTHERS>
  DEVICE Exponent advance(Chunk& chunk, float (&theta)[ROTATING]) {
    const int lane = lane_index();
    Exponent total = {};
    float start[ROTATING] = {};
    EACH (w, 4) {
      if (w == group_warp()) decay = decay + total;
      total = total + chunk.warp_decay[w];
      EACH (i, ROTATING) {
        if (w == group_warp()) start[i] = PAIRS < 32 ? theta[i] + earlier_angle : theta[i];
        theta[i] = wrap(theta[i] + chunk.warp_angle[w][i][32 - PAIRS + KeyLanes::pair()]);
      }
    }
    source = source + -decay;
    if (lane < WARP_TOKENS && writes_chunk())
      EACH (r, R) chunk.columns[group_warp() * 16 + lane * R + r] = OTHERS == EARLIER ? source : decay;
    EACH (t, TOKENS)
      EACH (i, ROTATING) angle[t][i] += start[i];
    return total;
  }

  // `decay`, `source` or `gates.gamma` of row result_row(i).
  static DEVICE auto of_row(auto value, int i) { return shuffle(value, result_row(i) % 16 / R); }

  // Adds the biases and rotates. Calls store(panel, first row, four pairs) for k's panels, and then q's.
  DEVICE void stage_keys(auto store) {
    float sin[ROTATING], cos[ROTATING];
    EACH (quad, KeyLanes::ROWS / 4) {
      Pair pairs[2 * PANELS][4];
      EACH (e, 4) {
        const int at = 4 * quad + e, t = at / R, r = at % R;
        if (r == 0)
          EACH (i, ROTATING) sin_and_cos(angle[t][i], sin[i], cos[i]);
        EACH (i, 2 * PANELS) {
          const int panel = i % PANELS;
          pairs[i][e] = add_pairs(normed[at][i], bias[r][i]);
          if (K > 0 && panel < ROTATING) {
            float u = low(pairs[i][e]), w = high(pairs[i][e]);
            rotate(u, w, sin[panel % ROTATING], cos[panel % ROTATING]);
            pairs[i][e] = pair_of(u, w);
          }
        }
      }
      EACH (i, 2 * PANELS) store(i, 4 * quad, pairs[i]);
    }
  }

  DEVICE void stage_keys_and_queries(Chunk& chunk, auto& q) {
    stage_keys([&](int i, int first, const Pair(&pairs)[4]) {
      if (i >= PANELS)
        q[i % PANELS].store_rows(first, pairs);
      else if (writes_chunk())
        chunk.k[i % PANELS].store_rows(first, pairs);
    });
  }

  DEVICE void stage_values(Values& v) {
    EACH (quad, ValueLanes::ROWS / 4) {
      Pair pairs[4];
      EACH (e, 4) {
        const int t = (4 * quad + e) / R, r = e % R;
        pairs[e] = MIMO ? pair_of(low(x[t]) * value_scale[r][0], high(x[t]) * value_scale[r][1]) : x[t];
      }
      v.store_rows(4 * quad, pairs);
    }
  }
};

// An element of a product of the chunk's rows with its rows.
struct Place {
  float decay;     // 2 ^ (row_exponent + column_exponent) if the column's token is one of the OTHERS, else 0
  bool own_token;  // the column's token is the row's
  bool diagonal;
};

// Makes left operands of such products. weigh(j, i, e, place, values) gives each one's value at a Result's
// at[j][2 * i + e]. It is not called where whole blocks of columns lie on the other side, which are zero.
template <Others OTHERS, int COUNT, class Weigh>
DEVICE void weigh_products(Left<64> (&left)[COUNT], const Exponent (&row_exponent)[2],
                           const Exponent* column_exponents, Weigh weigh) {
  EACH (block, 4) {
    // Whole blocks of 16 columns lie before the warp's rows, or after them. Only one needs a mask.
    const auto fill = [&](bool masked) {
#pragma unroll
      for (int j = 2 * block; j < 2 * block + 2; ++j) {
        const auto exponent = reinterpret_cast<const Vector<Exponent, 2>*>(column_exponents)[result_pair(j)];
        EACH (i, 2) {
          float values[2][COUNT] = {};
          const bool corner = masked && j % 2 == i;  // of 8 x 8, on the diagonal
          EACH (e, 2) {
            const int row = lane_index() / 4, column = 2 * result_pair(0) + e;
            if (masked && (OTHERS == EARLIER ? j % 2 > i : j % 2 < i)) continue;
            const bool other = !corner || (OTHERS == EARLIER ? column / R < row / R : column / R > row / R);
            const float decay = power(row_exponent[i] + exponent[e]);
            weigh(j, i, e, Place{other ? decay : 0, corner && column / R == row / R, corner && column == row},
                  values[e]);
          }
          EACH (which, COUNT) left[which].set(j, i, values[0][which], values[1][which]);
        }
      }
    };
    if (OTHERS == EARLIER ? block < group_warp() : block > group_warp())
      fill(false);
    else if (block == group_warp())
      fill(true);
    else
      EACH (which, COUNT)
        EACH (p, PARTS)
          EACH (e, 4) left[which].part[p].step[block][e] = 0;
  }
}
