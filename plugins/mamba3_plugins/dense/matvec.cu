// One token times a (rows, COLUMNS) weight, with the work before and after it folded in.
//
// A single token's time is launches and weight reads. So each warp has its weights on their way into
// registers before it waits for the launch that makes its input.
#include "dense/dense.cuh"

struct Args {
  const T *weight, *input;
  const float *norm_weight, *norm_bias;  // (COLUMNS); the bias is for LayerNorm only
  float *residual, *logits;
  T* out;
  i64 rows;
};

// Values of KIND. All but ADD read the normed residual.
#define PROJECT 0  // out = W x
#define GATE 1     // out = value * SiLU(gate); the weight has the gates' rows after the values'
#define LOGITS 2   // logits = W x
#define ADD 3      // residual += W input

static_assert(PIECE > 1 && (KIND != GATE || WARP_ROWS == 2));
constexpr int PIECES = COLUMNS / PIECE, LANE_PIECES = CEIL_DIV(PIECES, 32);

struct Shared {
  Piece x[PIECES];
  float scratch[2][THREADS / 32];
};

DEVICE float element(const Words<4>& words, int e) {
  return DTYPE == F32 ? as_float(words[e % 4]) : e % 2 ? high(words[e / 2]) : low(words[e / 2]);
}

KERNEL(THREADS, 2) ENTRY(const Args a) {
  allow_next_launch();
  Shared& s = shared<Shared>();
  const int lane = lane_index();
  const i64 first = (i64(block_index()) * (THREADS / 32) + warp_index()) * (KIND == GATE ? 1 : WARP_ROWS);
  Words<4> weights[WARP_ROWS][LANE_PIECES] = {};
  EACH (r, WARP_ROWS) {
    const T* from = a.weight + (KIND == GATE ? first + r * a.rows : first + r) * COLUMNS;
    if (first + (KIND == GATE ? 0 : r) < a.rows)
      EACH (i, LANE_PIECES)
        if (32 * i + lane < PIECES) weights[r][i] = load_once(from + (32 * i + lane) * PIECE);
  }

  float before = 0;
  if (KIND == ADD) {
    await_previous_launch();
    if (lane < WARP_ROWS && first + lane < a.rows) before = a.residual[first + lane];
    EACH (i, CEIL_DIV(PIECES, THREADS))
      if (own_run(i) < PIECES) s.x[own_run(i)] = reinterpret_cast<const Piece*>(a.input)[own_run(i)];
  } else {
    Spread x, norm_weight;
    norm_weight.load(a.norm_weight);
    await_previous_launch();
    x.load(a.residual);
    x.normalise(reinterpret_cast<T*>(s.x), norm_weight, a.norm_bias, s.scratch);
  }
  sync_block();

  float sum[WARP_ROWS] = {};
  EACH (i, LANE_PIECES) {
    if (32 * i + lane >= PIECES) continue;
    const Words<4> x = reinterpret_cast<const Words<4>*>(s.x)[32 * i + lane];
    EACH (r, WARP_ROWS)
      EACH (e, PIECE) sum[r] = fmaf(element(weights[r][i], e), element(x, e), sum[r]);
  }
  EACH (r, WARP_ROWS) sum[r] = lane_sum(sum[r]);
  EACH (r, (KIND == GATE ? 1 : WARP_ROWS)) {
    if (lane != r || first + r >= a.rows) continue;
    if (KIND == PROJECT) a.out[first + r] = narrow(sum[r]);
    if (KIND == GATE) a.out[first] = narrow(sum[0] * silu(sum[WARP_ROWS - 1]));
    if (KIND == LOGITS) a.logits[first + r] = sum[r];
    if (KIND == ADD) a.residual[first + r] = before + sum[r];
  }
}
