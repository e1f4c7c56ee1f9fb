// One slice of a head's state as the tensor-core kernels hold it, and how it is read, written and updated.
#pragma once
#include "scan/tensor/chunk.cuh"

// A TILE_P x N matrix, S or its gradient. Warps past its rows hold zeros.
using StateMatrix = Result<TILE_N>[PANELS];
using StatePanels = Panel<TILE_P, TILE_N>[PANELS];

// Calls visit(u, w, p, pair) for the two halves of each of this thread's pairs that are not padding.
DEVICE void each_pair(StateMatrix& matrix, auto visit) {
  EACH (i, 2)
    if (const int p = slice_index() * TILE_P + result_row(i); P % 64 == 0 || p < P)
      EACH (panel, PANELS)
        EACH (j, TILE_N / 8)
          if (const int pair = 32 * panel + result_pair(j); has_pair(pair))
            visit(matrix[panel].at[j][2 * i], matrix[panel].at[j][2 * i + 1], p, pair);
}

// From and to a head's (P, N) floats. Loading leaves the padding as it was.
DEVICE void load_matrix(StateMatrix& matrix, const float* from) {
  each_pair(matrix, [&](float& u, float& w, int p, int pair) {
    const Floats<2> both = load_pair(from + p * N, pair);
    u = both[0], w = both[1];
  });
}
DEVICE void store_matrix(StateMatrix& matrix, float* to) {
  each_pair(matrix, [&](float u, float w, int p, int pair) {
    if (MIMO)
      to[p * N + pair_index(pair, 0)] = u, to[p * N + pair_index(pair, 1)] = w;
    else
      reinterpret_cast<Floats<2>*>(to + p * N)[pair] = {u, w};
  });
}

DEVICE void stage_matrix(const StateMatrix& matrix, StatePanels& panels) {
  if (has_rows<TILE_P>())
    EACH (i, PANELS) rounded(matrix[i]).store(panels[i]);
}

// Starts matrix <- alpha matrix + (2 ^ (exponents + shift) values)^T keys. `left` is busy until finish().
DEVICE void accumulate(StateMatrix& matrix, float alpha, Left<64>& left, const Values& values,
                       const Exponent* exponents, Exponent shift, const Keys& keys) {
  if (has_rows<TILE_P>()) {
    left.load_transposed(values);
    left.scale_columns(exponents, shift);
  } else if (WGMMA) {  // which every warp must issue
    left = {};
  } else {
    return;
  }
  EACH (i, PANELS) matrix[i].scale_rows(alpha, alpha);
  pin(matrix);
  EACH (i, PANELS) multiply<PLAIN>(matrix[i], left, keys[i], true);
}

// What a run of tokens does to a matrix, stored in the threads' own order.
struct Summary {
  Floats<4> added[PANELS][TILE_N / 8][2 * TILE_P];
  float theta[PANELS][32];
  float decay, padding[3];

  DEVICE void write(const StateMatrix& matrix, float whole_decay) {
    if (has_rows<TILE_P>())
      EACH (i, PANELS)
        EACH (j, TILE_N / 8) {
          const float (&at)[4] = matrix[i].at[j];
          added[i][j][group_thread()] = {at[0], at[1], at[2], at[3]};
        }
    if (group_thread() == 0) decay = whole_decay;
  }

  // Takes a matrix past the run. adjust(four, panel, j) may change what is added to matrix[panel].at[j].
  DEVICE void apply(StateMatrix& matrix, auto adjust) const {
    const float alpha = fast_exp2(decay);
    if (has_rows<TILE_P>())
      EACH (i, PANELS)
        EACH (j, TILE_N / 8) {
          Floats<4> four = added[i][j][group_thread()];
          adjust(four, i, j);
          EACH (e, 4) matrix[i].at[j][e] = fmaf(alpha, matrix[i].at[j][e], four[e]);
        }
  }
};

// Between chunks `ssm` already holds the next token's share of the last one: S_t + carry_{t+1} U_t.
struct State {
  StateMatrix ssm;
  float theta[ROTATING];  // of key_pair()

  // Into a state of zeros.
  DEVICE void load(const LayerArgs& a, const Row& row, int head) {
    if (row.stateless) return;
    const float carry =
        activate(load_gates(a.proj + row.first * WIDTH, head), a.params[DT_BIAS + head]).carry;
    if (row.half)
      each_pair(ssm, [&](float& u, float& w, int p, int pair) {
        u = f16_to_float(row.halves()[p * N + pair_index(pair, 0)]);
        w = f16_to_float(row.halves()[p * N + pair_index(pair, 1)]);
      });
    else
      load_matrix(ssm, row.ssm);
    for (int r = 0; r < R; ++r)
      each_pair(ssm, [&](float& u, float& w, int p, int pair) {
        const float v = carry * row.v[p] * mimo(a, MIMO_X, head, r, p);
        const Floats<2> k = load_pair(row.k + r * H * N, pair);
        u = fmaf(v, k[0], u), w = fmaf(v, k[1], w);
      });
    EACH (i, ROTATING) theta[i] = key_pair(i) < K ? row.angle[key_pair(i)] : 0;
  }

  // After the row's last chunk, which is still staged. The block must hold every slice.
  DEVICE void store(const LayerArgs& a, const Row& row, int head, const Chunk& chunk) {
    if (row.stateless) return;
    if (const u32 steps = row.steps(); row.half)
      each_pair(ssm, [&](float u, float w, int p, int pair) {
        EACH (half, 2) {
          const int at = p * N + pair_index(pair, half);
          row.halves()[at] = dithered(half ? w : u, at, steps);
        }
      });
    else
      store_matrix(ssm, row.ssm);
    const int r = warp_index(), last = row.length - 1;
    if (thread_index() < P)
      row.v[thread_index()] = widen(a.proj[(row.first + last) * WIDTH + AT_X + head * P + thread_index()]);
    if (r >= R || lane_index() >= KeyLanes::PAIRS) return;
    EACH (i, PANELS) {
      const Pair k = chunk.k[i].pair(last % CHUNK * R + r, lane_index());
      if (has_pair(key_pair(i)))
        EACH (half, 2) row.k[r * H * N + pair_index(key_pair(i), half)] = half ? high(k) : low(k);
    }
    EACH (i, ROTATING)
      if (r == 0 && key_pair(i) < K) row.angle[key_pair(i)] = theta[i];
  }

  DEVICE void summarise(Summary& summary, float decay) const {
    summary.write(ssm, decay);
    if (group_warp() == 0)
      EACH (i, ROTATING) summary.theta[i][lane_index()] = theta[i];
  }

  // Takes the state past a summarised run. The run began at angle zero, so it is rotated into place.
  DEVICE void follow(const Summary& summary) {
    float sin[ROTATING], cos[ROTATING];
    EACH (i, ROTATING) {
      sin_and_cos(theta[i], sin[i], cos[i]);
      theta[i] = wrap(theta[i] + summary.theta[i][lane_index()]);
    }
    summary.apply(ssm, [&](Floats<4>& added, int panel, int j) {
      if (32 * panel + 4 * j >= K) return;
      const float own_sin = shuffle(sin[panel % ROTATING], result_pair(j)),
                  own_cos = shuffle(cos[panel % ROTATING], result_pair(j));
      rotate(added[0], added[1], own_sin, own_cos);
      rotate(added[2], added[3], own_sin, own_cos);
    });
  }

  // Starts ssm <- 2 ^ decay ssm + (weighted V)^T K.
  DEVICE void absorb(Left<64>& left, const Chunk& chunk, const Values& v, Exponent decay) {
    accumulate(ssm, power(decay), left, v, chunk.columns, decay, chunk.k);
  }
};

struct SegmentArgs : TensorArgs {
  Summary* summaries;  // (batch, H, SLICES, segments)
  i64 segments, segment_tokens;
};

// Where there are too few (row, head) pairs to fill the device, rows are cut into segments. summarise.cu
// writes the incoming state and then what each segment but the last adds; scan_tensor.cu folds those that
// precede its own. So no block reads the pool in the launch that writes it.
struct Segment {
  int head, index, begin, end;
  i64 row;
  Summary* summaries;  // `segments` of them

  // For a launch over `count` segments of each row, from the `first`.
  DEVICE Segment(const SegmentArgs& a, u32 count, int first = 0) {
    head = job_index() % H, index = first + job_index() / H % count, row = job_index() / H / count;
    begin = index * a.segment_tokens, end = begin + a.segment_tokens;
    summaries = a.summaries + ((row * H + head) * SLICES + slice_index()) * a.segments;
  }

  DEVICE State first_state(const SegmentArgs& a, const Row& tokens) const {
    State state = {};
    if (a.segments == 1)
      state.load(a, tokens, head);
    else
      for (int i = 0; i <= index; ++i) state.follow(summaries[i]);
    return state;
  }
};
