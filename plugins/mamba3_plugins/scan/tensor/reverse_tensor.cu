// Runs backwards through one slice's chunks, with dS in registers. For each chunk, with S the state at its
// start, dS the gradient at its end, W the weights of chunk.cuh, w the weights at its end, and M = V dY^T .
// W^T,
//   dV = w (K dS^T) + (K Q^T . W^T + D I) dY        dK = (w V) dS + M Q
//   dQ = (2 ^ decay dY) S + M^T K                   dS <- 2 ^ decay_last dS + (2 ^ decay dY)^T Q.
// dQ and dK share one rounded M, so that within a chunk their shares of the running sums cancel exactly.
// One block for each (row, segment, head, slice).
#include "scan/tensor/tensor_backward.cuh"

struct Args : BackwardArgs {
  const float* d_last_ssm;
  T* d_proj;
  float *d_first_ssm, *d_theta, *row_sums, *skip_sums;
  Scalars* d_scalars;
  Border* borders;
};

struct Shared {
  StatePanels states[2 - EXACT];  // dS and S. If EXACT there is no room for both, and S follows dS
  Values dy;
  Keys q;
  Values v;  // a warp's own rows also carry its dV and then, if they are wide enough, its M
#if TILE_P < 64
  Panel<64, 64> m;
  DEVICE auto& mixed() { return m; }
#else
  DEVICE auto& mixed() { return v; }
#endif
  Plane<64, TILE_N> theta[ROTATING];  // a float32 in each word
  Chunk chunk;

  DEVICE StatePanels& d_ssm() { return states[0]; }
  DEVICE StatePanels& ssm() { return states[1 - EXACT]; }
};

constexpr int TILES = TILE_N / 8;  // of four pairs, in a panel
DEVICE bool rotates(int panel, int j) { return 32 * panel + 4 * j < K; }

// The work on one chunk. This thread's rows are result_row(0) and result_row(1).
struct Reverse {
  Shared& s;
  const Args& a;
  ValueGradients& sums;
  const int head;
  const i64 first;  // token
  const int count;
  const Exponent total;  // decay

  float d_decay[2], d_weight[2], d_gamma[2], d_theta[ROTATING][2][TILES < R ? R : TILES];

  DEVICE int token(int i) const { return result_row(i) / R; }
  DEVICE int own_head() const { return head * SLICES + slice_index(); }

  // dV, and the two left operands of dK: w V and M.
  DEVICE void values(Result<TILE_P>& dv, Left<TILE_P>& v, Left<64>& mixed, const Stager& stager, float skip) {
    Left<TILE_N> k[PANELS];
    Result<64> scores, dots;
    if (PARTS == 1)
      EACH (i, PANELS) k[i].load(s.chunk.k[i]);
    EACH (i, PANELS) {
      if (PARTS > 1 && i > 0) finish(scores, dv);  // one panel's registers at a time
      if (PARTS > 1) k[i].load(s.chunk.k[i]);
      multiply<TRANSPOSED, LATER>(scores, k[i], s.q[i], i > 0);
      multiply<TRANSPOSED>(dv, k[i], s.d_ssm()[i], i > 0);
    }
    Exponent undone[2];
    float weight[2], gamma[2], at_end[2];
    EACH (i, 2) {
      const Exponent source = stager.of_row(stager.source, i);
      undone[i] = -s.chunk.columns[result_row(i)], gamma[i] = stager.of_row(stager.gates.gamma, i);
      weight[i] = power(source + -undone[i]), at_end[i] = power(source + total);
    }
    finish(scores, dv);
    v.load(s.v);
    multiply<TRANSPOSED, LATER>(dots, v, s.dy, false);
    finish(dots);
    EACH (i, 2) {
      EACH (j, TILE_P / 8)
        d_weight[i] = fmaf(low(v.pair(j, i)), dv.at[j][2 * i],
                           fmaf(high(v.pair(j, i)), dv.at[j][2 * i + 1], d_weight[i]));
      d_weight[i] *= power(total + undone[i]);
    }
    if (PARTS == 1) v.scale_rows(at_end);
    dv.scale_rows(at_end[0], at_end[1]);

    Left<64> weighed[2];
    weigh_products<LATER>(
        weighed, undone, s.chunk.columns, [&](int j, int i, int e, Place place, float (&to)[2]) {
          const float score = scores.at[j][2 * i + e], dot = dots.at[j][2 * i + e], both = score * dot;
          const float factor = place.own_token ? gamma[i] : place.decay * weight[i];
          d_weight[i] = fmaf(both, place.decay, d_weight[i]);
          to[0] = score * factor, to[1] = dot * factor;
          if (place.own_token) d_gamma[i] += both;
          if (place.diagonal) to[0] += skip, sums.skip += dot;
        });
    pin(dv);
    multiply<PLAIN, LATER>(dv, weighed[0], s.dy, true);
    finish(dv);
    if (PARTS > 1) v.load(s.v), v.scale_rows(at_end);  // too many registers to have kept
    mixed = weighed[1];
  }

  DEVICE void write_dx(const Result<TILE_P>& dv, const Stager& stager) {
    const ValuePairs& x = stager.x;
    Pair rows[ValueLanes::ROWS / 4][4];
    ValuePairs dx;
    sync_warp();
    rounded(dv).store(s.v);
    sync_warp();
    EACH (quad, ValueLanes::ROWS / 4) s.v.load_rows(4 * quad, rows[quad]);
    sync_warp();
    EACH (t, ValueLanes::TOKENS) {
      Own sum = {};
      EACH (r, R) {
        dx[t] = rows[(t * R + r) / 4][(t * R + r) % 4];
        sums.add(stager.value_scale[r].item, r, {low(dx[t]), high(dx[t])}, {low(x[t]), high(x[t])}, sum);
      }
      if (MIMO) dx[t] = pair_of(sum[0], sum[1]);
    }
    const int before = group_warp() * WARP_TOKENS;
    store_pairs<WIDTH>(a.d_proj + (first + before) * WIDTH + AT_X + head * P, dx, count - before);
  }

  // Writes a panel of dq or dk rotated back, and adds its share of the running sums.
  template <bool IS_Q>
  DEVICE void emit(const Result<TILE_N>& gradient, const Left<TILE_N>& values, int panel) {
    Fragment<TILE_N> theta;
    if (panel < ROTATING) theta.load(s.theta[panel % ROTATING]);
    EACH (i, 2) {
      Vector<Pair, STORED_RUN> runs[TILES / STORED_RUN];
      float dot[2] = {};
      EACH (j, TILES) {
        const float u = low(values.pair(j, i)), w = high(values.pair(j, i));
        float du = gradient.at[j][2 * i], dw = gradient.at[j][2 * i + 1];
        dot[0] = fmaf(u, du, dot[0]), dot[1] = fmaf(w, dw, dot[1]);
        if (rotates(panel, j)) {
          float sin, cos, &sum = d_theta[panel % ROTATING][i][j];
          sum = IS_Q ? fmaf(u, dw, fmaf(-w, du, sum)) : cross(u, w, du, dw);
          sin_and_cos(as_float(theta.word(j, i)), sin, cos);
          rotate(du, dw, -sin, cos);
        }
        runs[j / STORED_RUN][j % STORED_RUN] = pair_of(du, dw);
      }
      d_decay[i] += IS_Q ? dot[0] + dot[1] : -dot[0] - dot[1];
      T* to = d_qk_at(a, first, head, IS_Q, 0) + slice_index() * D_QK_SLICE + i64(result_row(i)) * D_QK_ROW +
              64 * panel;
      if (token(i) < count)
        EACH (run, TILES / STORED_RUN)
          reinterpret_cast<Vector<Pair, STORED_RUN>*>(to)[4 * run + lane_index() % 4] = runs[run];
    }
  }

  // dQ or dK = rows * states + mixed * others, a panel at a time, since dS leaves no registers for more.
  // Panels that rotate come last for dK and first for dQ, so that d_theta is held briefly.
  template <bool IS_Q>
  DEVICE void queries_or_keys(Left<TILE_P>& rows, Left<64>& mixed) {
    EACH (i, PANELS) {
      const int panel = IS_Q ? i : PANELS - 1 - i;
      Result<TILE_N> gradient;
      Left<TILE_N> values;
      multiply<PLAIN>(gradient, rows, (IS_Q ? s.ssm() : s.d_ssm())[panel], false);
      multiply<PLAIN, IS_Q ? EARLIER : LATER>(gradient, mixed, (IS_Q ? s.chunk.k : s.q)[panel], true);
      values.load((IS_Q ? s.q : s.chunk.k)[panel]);
      finish(gradient);
      emit<IS_Q>(gradient, values, panel);
      if (IS_Q && panel < ROTATING) write_theta(panel % ROTATING);
    }
  }

  // A token's ranks are adjacent rows, so the lanes that sum them are four apart.
  DEVICE void write_theta(int panel) {
    constexpr int RUN = R == 1 ? STORED_RUN : R;
    EACH (i, 2) {
      float* to = d_theta_at(a, first + token(i), own_head()) + 32 * panel;
      EACH (run, CEIL_DIV(TILES, RUN)) {
        if (!rotates(panel, run * RUN)) continue;
        const float* own = d_theta[panel][i] + run * RUN;
        if constexpr (R == 1) {
          Floats<RUN> stored;
          EACH (j, RUN) stored[j] = own[j];
          if (token(i) < count) reinterpret_cast<Floats<RUN>*>(to)[4 * run + lane_index() % 4] = stored;
        } else {
          const float sum = scatter_sum<R, 4>(own);
          const int pair = 4 * R * run + lane_index() % (4 * R);
          if (token(i) < count && (TILES >= R || pair < TILE_N / 2)) to[pair] = sum;
        }
      }
    }
  }

  DEVICE void write_scalars() {
    EACH (i, 2) {
      const float weight = lane_sum<4 * R>(d_weight[i]);
      const Scalars own = {lane_sum<4 * R>(d_decay[i]), weight + lane_sum<4 * R>(d_gamma[i]), weight};
      if (token(i) < count && lane_index() % (4 * R) == 0)
        d_scalars_at(a, first + token(i), own_head()) = own;
    }
  }

  DEVICE void write_border(const StateMatrix& d_ssm, Border* borders) {
    if (!has_rows<TILE_P>()) return;
    Border& border = borders[slice_index() * TILE_P / 16 + group_warp()];
    float dot[2] = {};
    EACH (panel, PANELS) {
      Left<TILE_N> ssm;
      ssm.load(s.ssm()[panel]);
      float crosses[TILES] = {};
      EACH (j, TILES)
        EACH (i, 2) {
          const float u = low(ssm.pair(j, i)), w = high(ssm.pair(j, i));
          const float du = d_ssm[panel].at[j][2 * i], dw = d_ssm[panel].at[j][2 * i + 1];
          dot[0] = fmaf(u, du, dot[0]), dot[1] = fmaf(w, dw, dot[1]);
          if (rotates(panel, j)) crosses[j] = fmaf(u, dw, fmaf(-w, du, crosses[j]));
        }
      if (panel >= ROTATING) continue;
      const float cross = strided_sum<KeyLanes::PAIRS>(scatter_sum<TILES, 4>(crosses));
      if (lane_index() < KeyLanes::PAIRS) border.cross[key_pair(panel)] = cross;
    }
    const float sum = lane_sum(dot[0] + dot[1]);
    if (lane_index() == 0) border.dot = sum;
  }
};

KERNEL(THREADS, RESIDENT_BLOCKS) ENTRY(const Args a) {
  Shared& s = shared<Shared>();
  const Segment segment(a, a.segments);
  const int head = segment.head;
  const Row row = find_row(a, segment.row, head);
  const i64 at_ssm = (segment.row * H + head) * P * N;
  StateMatrix d_ssm = {};
  if (!row.stateless) load_matrix(d_ssm, a.d_last_ssm + at_ssm);
  for (int i = CEIL_DIV(row.length, a.segment_tokens) - 1; i > segment.index; --i)
    segment.summaries[i].apply(d_ssm, [](Floats<4>&, int, int) {});
  const float skip = a.params[SKIP + head];
  ValueGradients sums = {};
  Stager stager(a, row, head);
  float theta[ROTATING];

  const auto fetch_theta = [&](int begin) {
    EACH (i, ROTATING) theta[i] = begin < row.length ? theta_at(a, segment, row, begin)[32 * i] : 0;
  };
  const int nowhere = row.length;  // a chunk from which nothing is fetched
  int begin = segment.begin < row.length ? (smaller(segment.end, row.length) - 1) / CHUNK * CHUNK : nowhere;
  stager.fetch(begin), fetch_theta(begin);
  while (begin != nowhere) {
    stager.sum(s.chunk, begin);
    sync_block();
    const Saved saved(a, segment, row, begin);
    saved.fetch_dy(s.dy);
    if (!EXACT) saved.fetch(s.ssm());
    const Exponent total = stager.advance<LATER>(s.chunk, theta);
    stager.stage_keys_and_queries(s.chunk, s.q);
    stager.stage_values(s.v);
    EACH (i, ROTATING)
      EACH (quad, KeyLanes::ROWS / 4) {
        u32 angles[4];
        EACH (e, 4) angles[e] = as_bits(stager.angle[(4 * quad + e) / R][i]);
        s.theta[i].store_rows(4 * quad, angles);
      }
    stage_matrix(d_ssm, s.d_ssm());
    await_copies();
    publish_panels();

    Reverse reverse{s, a, sums, head, row.first + begin, row.length - begin, total};
    Result<TILE_P> dv;
    Left<TILE_P> rows;
    Left<64> mixed;
    reverse.values(dv, rows, mixed, stager, skip);
    reverse.write_dx(dv, stager);
    mixed.store(s.mixed());
    reverse.queries_or_keys<false>(rows, mixed);
    if (EXACT) sync_block(), saved.fetch(s.ssm());
    rows.load(s.dy);
    rows.scale_rows({power(s.chunk.columns[result_row(0)]), power(s.chunk.columns[result_row(1)])});
    if (EXACT) await_copies();
    EXACT ? publish_panels() : sync_block();
    mixed.load_transposed(s.mixed());
    reverse.queries_or_keys<true>(rows, mixed);

    const int next = begin > segment.begin ? begin - CHUNK : nowhere;
    stager.fetch_values(next), stager.fetch_gates(next), fetch_theta(next);
    accumulate(d_ssm, power(total), mixed, s.dy, s.chunk.columns, {}, s.q);
    reverse.write_scalars();
    finish(d_ssm);
    stager.fetch_common(next);
    reverse.write_border(d_ssm, borders_at(a, span_of(segment, row, begin), head));
    begin = next;
  }
  if (segment.index == 0 && !row.stateless) store_matrix(d_ssm, a.d_first_ssm + at_ssm);
  sums.store(a, job_index() / H, head);
}
