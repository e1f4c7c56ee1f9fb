// The tensor-core route's backward walk, with dS in registers. For each chunk, with S the state at its start,
// dS the gradient at its end, W the weights of chunk.cuh, w the weights at its end, and M = V dY^T . W^T,
//   dV = w (K dS^T) + (K Q^T . W^T + D I) dY        dK = (w V) dS + M Q
//   dQ = (2 ^ decay dY) S + M^T K                   dS <- 2 ^ decay_last dS + (2 ^ decay dY)^T Q.
// dQ and dK share one rounded M, so that within a chunk their shares of the running sums cancel exactly.
#include "scan/tensor/tensor_backward.cuh"

struct Args : TensorArgs {
  const float* d_last_ssm;
  T *d_proj, *d_qk;
  float *d_first_ssm, *saved_theta, *d_theta, *row_sums;
  Scalars* d_scalars;
  Border* borders;
};

struct Shared {
  Saved saved;
  Panel d_ssm[PANELS];
  Chunk chunk;           // a warp's own rows of v also carry its dV, and then its M
  Panel theta[TURNING];  // float32
};

// The work on one chunk. This thread's rows are result_row(0) and result_row(1).
struct Reverse {
  Shared& s;
  const Args& a;
  ValueGradients& sums;
  const int head;
  const i64 first;  // token
  const int count;
  const float total;  // decay

  float d_decay[2], d_weight[2], d_gamma[2], d_theta[TURNING][2][8];

  DEVICE int token(int i) const { return result_row(i) / R; }
  DEVICE float of_row(const float* values, int i) const { return values[result_row(i)]; }

  // dV, and the two left operands of dK: w V and M.
  DEVICE void values(Result& dv, Left& v, Left& mixed, float skip) {
    Left k[PANELS];
    Result scores, dots;
    EACH (i, PANELS) k[i].load(s.chunk.k[i]);
    EACH (i, PANELS) {
      multiply<TRANSPOSED>(scores, k[i], s.chunk.q[i], i > 0);
      multiply<TRANSPOSED>(dv, k[i], s.d_ssm[i], i > 0);
    }
    float undone[2], weight[2], gamma[2], at_end[2];
    EACH (i, 2) {
      undone[i] = -of_row(s.chunk.decay, i), gamma[i] = of_row(s.chunk.gamma, i);
      weight[i] = fast_exp2(of_row(s.chunk.source, i) - undone[i]);
      at_end[i] = fast_exp2(of_row(s.chunk.source, i) + total);
    }
    finish(scores, dv);
    v.load(s.chunk.v);
    multiply<TRANSPOSED>(dots, v, s.saved.dy, false);
    finish(dots);
    EACH (i, 2) {
      EACH (j, 8)
        d_weight[i] = fmaf(low(v.word(j, i)), dv.at[j][2 * i],
                           fmaf(high(v.word(j, i)), dv.at[j][2 * i + 1], d_weight[i]));
      d_weight[i] *= fast_exp2(total + undone[i]);
    }
    v.scale_rows(at_end);
    dv.scale_rows(at_end[0], at_end[1]);

    Left weighed[2];
    weigh_products<LATER>(
        weighed, undone, s.chunk.decay, [&](int j, int i, int e, Place place, float (&to)[2]) {
          const float score = scores.at[j][2 * i + e], dot = dots.at[j][2 * i + e], both = score * dot;
          const float factor = place.own_token ? gamma[i] : place.decay * weight[i];
          d_weight[i] = fmaf(both, place.decay, d_weight[i]);
          to[0] = score * factor, to[1] = dot * factor;
          if (place.own_token) d_gamma[i] += both;
          if (place.diagonal) to[0] += skip, sums.skip += dot;
        });
    settle(dv);
    multiply<PLAIN>(dv, weighed[0], s.saved.dy, true);
    finish(dv);
    mixed = weighed[1];
  }

  DEVICE void write_dx(const Result& dv, const u32 (&x)[WARP_TOKENS]) {
    Own scales[R];
    sums.load_scales(scales, a, head);
    u32 rows[4][4], dx[WARP_TOKENS];
    sync_warp();
    rounded(dv).store(s.chunk.v);
    sync_warp();
    EACH (quad, 4) s.chunk.v.load_rows(4 * quad, rows[quad]);
    sync_warp();
    EACH (t, WARP_TOKENS) {
      Own sum = {};
      EACH (r, R) {
        dx[t] = rows[(t * R + r) / 4][(t * R + r) % 4];
        sums.add(scales, r, {low(dx[t]), high(dx[t])}, {low(x[t]), high(x[t])}, sum);
      }
      if (MIMO) dx[t] = pack(sum[0], sum[1]);
    }
    const int before = warp_index() * WARP_TOKENS;
    store_pairs<WIDTH>(a.d_proj + (first + before) * WIDTH + AT_X + head * P, dx, count - before);
  }

  // Writes a panel of dq or dk turned back, and adds its share of the running sums.
  template <bool IS_Q>
  DEVICE void emit(const Result& gradient, const Left& values, int panel) {
    Left theta;
    if (panel < TURNING) theta.load(s.theta[panel % TURNING]);
    EACH (i, 2) {
      Words<4> words[2];
      float dot[2] = {};
      EACH (j, 8) {
        const float u = low(values.word(j, i)), w = high(values.word(j, i));
        float du = gradient.at[j][2 * i], dw = gradient.at[j][2 * i + 1];
        dot[0] = fmaf(u, du, dot[0]), dot[1] = fmaf(w, dw, dot[1]);
        if (panel < TURNING) {
          float sin, cos, &sum = d_theta[panel % TURNING][i][j];
          sum = IS_Q ? fmaf(u, dw, fmaf(-w, du, sum)) : cross(u, w, du, dw);
          fast_sincos(as_float(theta.word(j, i)), sin, cos);
          turn(du, dw, -sin, cos);
        }
        words[j / 4][j % 4] = pack(du, dw);
      }
      d_decay[i] += IS_Q ? dot[0] + dot[1] : -dot[0] - dot[1];
      T* to = d_qk_at(a, first, head, IS_Q, 0) + i64(result_row(i)) * D_QK_ROW + 64 * panel;
      if (token(i) < count)
        EACH (half, 2) reinterpret_cast<Words<4>*>(to)[4 * half + lane_index() % 4] = words[half];
    }
  }

  // dQ or dK = rows * states + mixed * others, a panel at a time, since dS leaves no registers for more.
  // Panels that turn come last for dK and first for dQ, so that d_theta is held briefly.
  template <bool IS_Q>
  DEVICE void queries_or_keys(Left& rows, Left& mixed) {
    EACH (i, PANELS) {
      const int panel = IS_Q ? i : PANELS - 1 - i;
      Result gradient;
      Left values;
      multiply<PLAIN>(gradient, rows, (IS_Q ? s.saved.ssm : s.d_ssm)[panel], false);
      multiply<PLAIN>(gradient, mixed, (IS_Q ? s.chunk.k : s.chunk.q)[panel], true);
      values.load((IS_Q ? s.chunk.q : s.chunk.k)[panel]);
      finish(gradient);
      emit<IS_Q>(gradient, values, panel);
      if (IS_Q && panel < TURNING) write_theta(panel % TURNING);
    }
  }

  // A token's ranks are adjacent rows, so the lanes that sum them are four apart.
  DEVICE void write_theta(int panel) {
    EACH (i, 2) {
      float* to = d_theta_at(a, first + token(i), head) + 32 * panel;
      const float (&own)[8] = d_theta[panel][i];
      EACH (run, (R == 1 ? 2 : 8 / R)) {
        const float sum = scatter_sum<R, 4>(own + run * R);
        if (token(i) >= count) continue;
        if (R == 1)
          reinterpret_cast<Floats<4>*>(to)[4 * run + lane_index() % 4] = {
              own[4 * run % 8], own[4 * run % 8 + 1], own[4 * run % 8 + 2], own[4 * run % 8 + 3]};
        else
          to[4 * R * run + lane_index() % (4 * R)] = sum;
      }
    }
  }

  // Starts taking dS to the chunk's start.
  DEVICE void state(Result (&d_ssm)[PANELS], Left& dy) {
    dy.load_transposed(s.saved.dy);
    dy.scale_columns(s.chunk.decay, 0);
    EACH (i, PANELS) d_ssm[i].scale_rows(fast_exp2(total), fast_exp2(total));
    settle(d_ssm);
    EACH (i, PANELS) multiply<PLAIN>(d_ssm[i], dy, s.chunk.q[i], true);
  }

  DEVICE void write_scalars() {
    EACH (i, 2) {
      const float weight = lane_sum<4 * R>(d_weight[i]);
      const Scalars own = {lane_sum<4 * R>(d_decay[i]), weight + lane_sum<4 * R>(d_gamma[i]), weight};
      if (token(i) < count && lane_index() % (4 * R) == 0) d_scalars_at(a, first + token(i), head) = own;
    }
  }

  DEVICE void write_border(const Result (&d_ssm)[PANELS], Border& border) {
    float dot[2] = {};
    EACH (panel, PANELS) {
      Left ssm;
      ssm.load(s.saved.ssm[panel]);
      float crosses[8] = {};
      EACH (j, 8)
        EACH (i, 2) {
          const float u = low(ssm.word(j, i)), w = high(ssm.word(j, i));
          const float du = d_ssm[panel].at[j][2 * i], dw = d_ssm[panel].at[j][2 * i + 1];
          dot[0] = fmaf(u, du, dot[0]), dot[1] = fmaf(w, dw, dot[1]);
          crosses[j] = fmaf(u, dw, fmaf(-w, du, crosses[j]));
        }
      if (panel < TURNING) border.cross[32 * panel + lane_index()] = scatter_sum<8, 4>(crosses);
    }
    const float sum = lane_sum(dot[0] + dot[1]);
    if (lane_index() == 0) border.dot = sum;
  }
};

KERNEL(THREADS, 2) ENTRY(const Args a) {
  Shared& s = shared<Shared>();
  const int head = block_index() % H;
  const Row row = find_row(a, block_index() / H, head);
  const i64 at_ssm = i64(block_index()) * P * N;
  Result d_ssm[PANELS];
  for_each_element(d_ssm, [&](float& d, int p, int n) { d = a.d_last_ssm[at_ssm + p * N + n]; });
  const float skip = a.params[SKIP + head];
  ValueGradients sums = {};
  Stager stager(a, row, head);
  float theta[TURNING];

  const auto fetch_own = [&](int begin) {
    stager.fetch_own(begin);
    EACH (i, TURNING) theta[i] = begin < row.length ? theta_at(a, span_of(row, begin), head)[32 * i] : 0;
  };
  int begin = row.length ? (row.length - 1) / CHUNK * CHUNK : 0;
  fetch_own(begin);
  stager.fetch_common(begin);
  while (begin < row.length) {
    stager.sum(s.chunk, begin);
    sync_block();
    each_saved_piece<PANELS + 1>(reinterpret_cast<Panel*>(&s.saved), saved_at(a, row, begin, head),
                                 [](Words<4>* own, Words<4>* kept) { copy_async(own, kept); });
    const float total = stager.stage<true>(s.chunk, theta);
    EACH (i, TURNING)
      EACH (quad, 4) {
        u32 angles[4];
        EACH (e, 4) angles[e] = as_bits(stager.angle[(4 * quad + e) / R][i]);
        s.theta[i].store_rows(4 * quad, angles);
      }
    EACH (i, PANELS) rounded(d_ssm[i]).store(s.d_ssm[i]);
    await_copies();
    publish_panels();

    Reverse reverse{s, a, sums, head, row.first + begin, row.length - begin, total};
    Result dv;
    Left rows, mixed;
    reverse.values(dv, rows, mixed, skip);
    reverse.write_dx(dv, stager.x);
    mixed.store(s.chunk.v);
    reverse.queries_or_keys<false>(rows, mixed);
    rows.load(s.saved.dy);
    rows.scale_rows({fast_exp2(s.chunk.decay[result_row(0)]), fast_exp2(s.chunk.decay[result_row(1)])});
    sync_block();
    mixed.load_transposed(s.chunk.v);
    reverse.queries_or_keys<true>(rows, mixed);

    const int next = begin ? begin - CHUNK : row.length;  // where nothing is fetched
    fetch_own(next);
    reverse.state(d_ssm, rows);
    reverse.write_scalars();
    finish(d_ssm);
    stager.fetch_common(next);
    reverse.write_border(d_ssm, borders_at(a, span_of(row, begin), head)[warp_index()]);
    begin = next;
  }
  for_each_element(d_ssm, [&](float& d, int p, int n) { a.d_first_ssm[at_ssm + p * N + n] = d; });
  sums.store(a, block_index() / H, head);
}
