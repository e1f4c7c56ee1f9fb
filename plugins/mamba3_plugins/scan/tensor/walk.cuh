// Walks one head's chunks forwards, with the state in registers. For each, with W the weights of chunk.cuh,
//   Y = 2 ^ decay (Q S^T) + (Q K^T . W + D I) V,     S <- 2 ^ decay_last S + (W_last V)^T K.
#pragma once
#include "scan/tensor/tensor_state.cuh"

struct Shared {
  Panel ssm[PANELS];
  Chunk chunk;
};

// y changes hands, from the layout of a Result to one pair a lane, in the warp's own rows of q.
DEVICE Floats<2>& y_pair(Chunk& chunk, int row, int pair) {
  return reinterpret_cast<Floats<2>*>(chunk.q[pair / 16].words[row])[pair % 16 ^ (row & 3) << 2];
}

// left[t][s] = scores[t][s] times the weight of row s at row t, plus `skip` where s is t.
DEVICE void weigh_scores(Left (&left)[1], const Result& scores, const Chunk& chunk, float skip) {
  const float gamma[2] = {chunk.gamma[result_row(0)], chunk.gamma[result_row(1)]};
  weigh_products<EARLIER>(left, {chunk.decay[result_row(0)], chunk.decay[result_row(1)]}, chunk.source,
                          [&](int j, int i, int e, Place place, float (&value)[1]) {
                            value[0] = scores.at[j][2 * i + e] * (place.own_token ? gamma[i] : place.decay);
                            if (place.diagonal) value[0] += skip;
                          });
}

// Over tokens [first, end) of the row. For each chunk the visitor gets start(), then fetch() for loads of its
// own, and then finish(), with y in y_pair(), and a function to call once it has done one token.
template <class Visitor>
DEVICE void walk(Shared& s, State& state, const TensorArgs& a, const Row& row, int head, int first, int end,
                 Visitor& visitor) {
  Chunk& chunk = s.chunk;
  const float skip = a.params[SKIP + head];
  Stager stager(a, row, head);
  stager.fetch_own(first);
  stager.fetch_common(first);
  for (int begin = first; begin < end; begin += CHUNK) {
    stager.sum(chunk, begin);
    sync_block();
    visitor.start(begin, state);
    const float decay = stager.stage<true>(chunk, state.theta);
    EACH (i, PANELS) rounded(state.ssm[i]).store(s.ssm[i]);
    publish_panels();

    Left queries[PANELS], values, weights[1];
    Result scores, y;
    EACH (i, PANELS) queries[i].load(chunk.q[i]);
    EACH (i, PANELS) {
      multiply<TRANSPOSED>(scores, queries[i], chunk.k[i], i > 0);
      multiply<TRANSPOSED>(y, queries[i], s.ssm[i], i > 0);
    }
    u32 z[WARP_TOKENS];
    load_pairs<WIDTH>(z, a.proj + stager.first(begin) * WIDTH + AT_Z + head * P, stager.remaining(begin));
    visitor.fetch(stager.first(begin), stager.remaining(begin));
    stager.fetch_own(begin + CHUNK);
    finish(scores, y);

    y.scale_rows(fast_exp2(chunk.decay[result_row(0)]), fast_exp2(chunk.decay[result_row(1)]));
    settle(y);
    state.absorb(values, chunk, decay);
    weigh_scores(weights, scores, chunk, skip);
    multiply<PLAIN>(y, weights[0], chunk.v, true);
    finish(y, state.ssm);

    sync_warp();
    EACH (j, 8)
      EACH (i, 2) y_pair(chunk, result_row(i), result_pair(j)) = {y.at[j][2 * i], y.at[j][2 * i + 1]};
    sync_warp();
    // Loads are waited for in groups. Started any earlier, these would hold up the first use of z.
    const auto fetch = [&] { stager.fetch_common(begin + CHUNK); };
    visitor.finish(s, begin, z, stager.first(begin), stager.remaining(begin), fetch);
  }
  if (end == row.length) state.store(a, row, head, chunk);
}
