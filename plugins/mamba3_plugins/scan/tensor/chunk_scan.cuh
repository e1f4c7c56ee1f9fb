// Runs forwards through one head's chunks, with the state in registers. For each, with W the weights of
// chunk.cuh,
//   Y = 2 ^ decay (Q S^T) + (Q K^T . W + D I) V,     S <- 2 ^ decay_last S + (W_last V)^T K.
#pragma once
#include "scan/tensor/tensor_state.cuh"

static_assert(ALL_SLICES);

// Only the warp that stages a row of q reads it. The same memory later takes y from the layout of a Result to
// that of Lanes.
union WarpRows {
  Panel<16, TILE_N> q[PANELS];
  Floats<2> y[16 * ValueLanes::PAIRS];

  DEVICE Floats<2>& y_pair(u32 row, u32 pair) {
    return y[row * ValueLanes::PAIRS + (pair ^ (TILE_P == 16 ? row / 2 % 2 : row % 4) << 2)];
  }
};

struct Slice {
  StatePanels ssm;
  Values v;
  WarpRows rows[4];
};

// For the output norm: a number for each row of the chunk, summed over the head's width.
struct RowSums {
  float of_slice[SLICES][64];

  DEVICE void write(int row, float sum) { of_slice[slice_index()][16 * group_warp() + row] = sum; }
  static DEVICE void publish() { SLICES > 1 ? sync_block() : sync_warp(); }
  DEVICE float mean(int row) const {
    const int at = 16 * group_warp() + row;
    return (SLICES > 1 ? of_slice[0][at] + of_slice[SLICES - 1][at] : of_slice[0][at]) * (1.0f / P);
  }
};

struct Shared {
  Slice slices[SLICES];
  Chunk chunk;
#if OUT_NORM
  RowSums squares, dots;
#endif

  DEVICE Slice& slice() { return slices[slice_index()]; }
  DEVICE WarpRows& rows() { return slice().rows[group_warp()]; }

  // What the output norm multiplies one of this lane's rows of y by, and the lane's pair of that row after
  // it.
  DEVICE float y_scale(int row) {
#if OUT_NORM
    return inverse_sqrt(squares.mean(ValueLanes::row() + row) + NORM_EPS);
#else
    return 1;
#endif
  }
  DEVICE Floats<2> normed_y(int row) {
    const Floats<2> y = rows().y_pair(ValueLanes::row() + row, ValueLanes::pair());
    const float scale = y_scale(row);
    return {y[0] * scale, y[1] * scale};
  }

  DEVICE void write_y(const Result<TILE_P>& y) {
    sync_warp();
    EACH (j, TILE_P / 8)
      EACH (i, 2) rows().y_pair(result_row(i) % 16, result_pair(j)) = {y.at[j][2 * i], y.at[j][2 * i + 1]};
#if OUT_NORM
    EACH (i, 2) {
      float sum = 0;
      EACH (j, TILE_P / 8)
        EACH (e, 2) sum = fmaf(y.at[j][2 * i + e], y.at[j][2 * i + e], sum);
      sum = lane_sum<4>(sum);
      if (lane_index() % 4 == 0) squares.write(result_row(i) % 16, sum);
    }
    squares.publish();
#else
    sync_warp();
#endif
  }
};

// left[t][s] = scores[t][s] times the weight of row s at row t, plus `skip` where s is t.
DEVICE void weigh_scores(Left<64> (&left)[1], const Result<64>& scores, const Exponent (&decay)[2],
                         const float (&gamma)[2], const Chunk& chunk, float skip) {
  weigh_products<EARLIER>(left, decay, chunk.columns,
                          [&](int j, int i, int e, Place place, float (&value)[1]) {
                            value[0] = scores.at[j][2 * i + e] * (place.own_token ? gamma[i] : place.decay);
                            if (place.diagonal) value[0] += skip;
                          });
}

// Over the tokens of one segment. For each chunk the visitor gets start(), then fetch() for loads of its own,
// and then finish(), with y in shared memory and a function to call once it has done one token.
DEVICE void scan_chunks(const SegmentArgs& a, const Segment& segment, const Row& row, auto& visitor) {
  if (segment.begin >= row.length) return;
  Shared& s = shared<Shared>();
  Chunk& chunk = s.chunk;
  Slice& slice = s.slice();
  const int head = segment.head, end = smaller(segment.end, row.length);
  const float skip = a.params[SKIP + head];
  State state = segment.first_state(a, row);
  Stager stager(a, row, head);
  stager.fetch(segment.begin);
  for (int begin = segment.begin; begin < end; begin += CHUNK) {
    const int next = begin + CHUNK;
    stager.sum(chunk, begin);
    sync_block();
    visitor.start(begin, state);
    const Exponent decay = stager.advance<EARLIER>(chunk, state.theta);
    stager.fetch_gates(next);
    stager.stage_keys_and_queries(chunk, s.rows().q);
    stager.stage_values(slice.v);
    stage_matrix(state.ssm, slice.ssm);
    publish_panels();

    Left<TILE_N> queries[PANELS];
    Left<64> values, weights[1];
    Result<64> scores;
    Result<TILE_P> y;
    if (PARTS == 1)
      EACH (i, PANELS) queries[i].load(s.rows().q[i]);
    EACH (i, PANELS) {
      if (PARTS > 1 && i > 0) finish(scores, y);  // one panel's registers at a time
      if (PARTS > 1) queries[i].load(s.rows().q[i]);
      multiply<TRANSPOSED, EARLIER>(scores, queries[i], chunk.k[i], i > 0);
      multiply<TRANSPOSED>(y, queries[i], slice.ssm[i], i > 0);
    }
    const auto fetch = [&] {
      visitor.fetch(stager.first(begin), stager.remaining(begin)), stager.fetch_values(next);
    };
    if (PARTS == 1) fetch();
    const Exponent row_decay[2] = {stager.of_row(stager.decay, 0), stager.of_row(stager.decay, 1)};
    const float gamma[2] = {stager.of_row(stager.gates.gamma, 0), stager.of_row(stager.gates.gamma, 1)};
    finish(scores, y);

    y.scale_rows(power(row_decay[0]), power(row_decay[1]));
    pin(y);
    state.absorb(values, chunk, slice.v, decay);
    if (PARTS > 1) finish(state.ssm);
    weigh_scores(weights, scores, row_decay, gamma, chunk, skip);
    multiply<PLAIN, EARLIER>(y, weights[0], slice.v, true);
    if (PARTS > 1) fetch();
    finish(y, state.ssm);

    s.write_y(y);
    // Loads are waited for in groups. Started any earlier, these would hold up the first use of z.
    visitor.finish(s, begin, stager.first(begin), stager.remaining(begin),
                   [&] { stager.fetch_common(next); });
  }
  if (end == row.length) state.store(a, row, head, chunk);
}
