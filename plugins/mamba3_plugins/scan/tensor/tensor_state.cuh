// One head's state as the tensor-core kernels hold it, and its ways to and from memory.
#pragma once
#include "scan/tensor/chunk.cuh"

// Calls visit(element, p, n) for this thread's elements of a P x N matrix.
template <class Visit>
DEVICE void for_each_element(Result (&matrix)[PANELS], Visit visit) {
  EACH (panel, PANELS)
    EACH (j, 8)
      EACH (e, 4)
        visit(matrix[panel].at[j][e], result_row(e / 2), pair_index(32 * panel + result_pair(j), e % 2));
}

// What a run of tokens does to the state, stored in the threads' own order.
struct Summary {
  Floats<4> ssm[PANELS][8][THREADS];
  float theta[PANELS][32];
  float decay, padding[3];
};

// Between chunks `ssm` already holds the next token's share of the last one: S_t + carry_{t+1} U_t.
struct State {
  Result ssm[PANELS];
  float theta[TURNING];  // lane l has pair l

  DEVICE void load(const TensorArgs& a, const Row& row, int head) {
    const float carry =
        activate(load_gates(a.proj + row.first * WIDTH, head), a.params[DT_BIAS + head]).carry;
    if (row.half)
      for_each_element(ssm, [&](float& s, int p, int n) { s = f16_to_float(row.halves()[p * N + n]); });
    else
      for_each_element(ssm, [&](float& s, int p, int n) { s = row.ssm[p * N + n]; });
    for (int r = 0; r < R; ++r)
      for_each_element(ssm, [&](float& s, int p, int n) {
        s = fmaf(carry * row.v[p] * mimo(a, MIMO_X, head, r, p), row.k[r * H * N + n], s);
      });
    EACH (i, TURNING) theta[i] = 32 * i + lane_index() < K ? row.angle[32 * i + lane_index()] : 0;
  }

  // After the row's last chunk, which is still staged.
  DEVICE void store(const TensorArgs& a, const Row& row, int head, const Chunk& chunk) {
    if (const u32 steps = row.steps(); row.half)
      for_each_element(
          ssm, [&](float& s, int p, int n) { row.halves()[p * N + n] = dithered(s, p * N + n, steps); });
    else
      for_each_element(ssm, [&](float& s, int p, int n) { row.ssm[p * N + n] = s; });
    const int lane = lane_index(), last = row.length - 1;
    for (int r = warp_index(); r < R; r += 4)
      EACH (i, PANELS) {
        const u32 word = chunk.k[i].word(last % CHUNK * R + r, lane);
        row.k[r * H * N + pair_index(32 * i + lane, 0)] = low(word);
        row.k[r * H * N + pair_index(32 * i + lane, 1)] = high(word);
      }
    if (thread_index() < P)
      row.v[thread_index()] = widen(a.proj[(row.first + last) * WIDTH + AT_X + head * P + thread_index()]);
    if (warp_index() == 0)
      EACH (i, TURNING)
        if (32 * i + lane < K) row.angle[32 * i + lane] = theta[i];
  }

  DEVICE void summarise(Summary& summary, float decay) const {
    EACH (i, PANELS)
      EACH (j, 8) {
        const float (&at)[4] = ssm[i].at[j];
        summary.ssm[i][j][thread_index()] = {at[0], at[1], at[2], at[3]};
      }
    if (warp_index() == 0)
      EACH (i, TURNING) summary.theta[i][lane_index()] = theta[i];
    if (thread_index() == 0) summary.decay = decay;
  }

  // Takes the state past a summarised run. The run began at angle zero, so it is turned into place.
  DEVICE void follow(const Summary& summary) {
    const float alpha = fast_exp2(summary.decay);
    EACH (i, PANELS) {
      float sin = 0, cos = 1;
      if (i < TURNING) {
        float& angle = theta[i % TURNING];
        fast_sincos(angle, sin, cos);
        angle = wrap(angle + summary.theta[i][lane_index()]);
      }
      EACH (j, 8) {
        Floats<4> added = summary.ssm[i][j][thread_index()];
        if (i < TURNING) {
          const float own_sin = shuffle(sin, result_pair(j)), own_cos = shuffle(cos, result_pair(j));
          turn(added[0], added[1], own_sin, own_cos);
          turn(added[2], added[3], own_sin, own_cos);
        }
        EACH (e, 4) ssm[i].at[j][e] = fmaf(alpha, ssm[i].at[j][e], added[e]);
      }
    }
  }

  // Starts ssm <- 2 ^ decay ssm + (weighted V)^T K.
  DEVICE void absorb(Left& values, const Chunk& chunk, float decay) {
    values.load_transposed(chunk.v);
    values.scale_columns(chunk.source, decay);
    const float alpha = fast_exp2(decay);
    EACH (i, PANELS) ssm[i].scale_rows(alpha, alpha);
    settle(ssm);
    EACH (i, PANELS) multiply<PLAIN>(ssm[i], values, chunk.k[i], true);
  }
};

struct SegmentArgs : TensorArgs {
  Summary* summaries;  // (batch, H, segments)
  i64 segments, segment_tokens;
};

// Where there are too few (row, head) pairs to fill the device, rows are cut into segments. summarise.cu
// writes the incoming state and then what each segment but the last adds; scan_tensor.cu folds those that
// precede its own. So no block reads the pool in the launch that writes it.
struct Segment {
  int head, index, begin, end;
  i64 row;
  Summary* summaries;  // `segments` of them

  DEVICE explicit Segment(const SegmentArgs& a, u32 launched) {
    head = block_index() % H, index = block_index() / H % launched, row = block_index() / H / launched;
    begin = index * a.segment_tokens, end = begin + a.segment_tokens;
    summaries = a.summaries + (row * H + head) * a.segments;
  }
};
