// The tensor-core forward scan: one block for each (row, segment, head).
#include "scan/tensor/walk.cuh"

struct Args : SegmentArgs {
  T* out;  // (tokens, H, P)
};

DEVICE float fast_silu(float x) { return fmaf(0.5f * x, fast_tanh(0.5f * x), 0.5f * x); }

struct Output {
  const Args& a;
  const int head;

  DEVICE void start(int, const State&) {}
  DEVICE void fetch(i64, int) {}

  // Norms, gates and sums the ranks of the warp's first `count` tokens.
  template <class Fetch>
  DEVICE void finish(Shared& s, int, const u32 (&z)[WARP_TOKENS], i64 first, int count, Fetch fetch_next) {
    const int lane = lane_index();
    u32 out[WARP_TOKENS];
    Floats<2> gate_scale[R], out_scale[R];
    EACH (r, R) {
      gate_scale[r] = mimo_pair(a, MIMO_Z, head, r), out_scale[r] = mimo_pair(a, MIMO_O, head, r);
      if (OUT_NORM)
        EACH (e, 2) out_scale[r][e] *= a.params[Y_NORM + head * P + 2 * lane + e];
    }
    EACH (t, WARP_TOKENS) {
      float sum[2];
      EACH (r, R) {
        const Floats<2> y = y_pair(s.chunk, warp_index() * 16 + t * R + r, lane);
        const float scale = OUT_NORM ? inverse_sqrt(lane_sum(y[0] * y[0] + y[1] * y[1]) / P + NORM_EPS) : 1;
        EACH (e, 2) {
          const float gate = MAMBA2 ? 1 : fast_silu((e ? high(z[t]) : low(z[t])) * gate_scale[r][e]);
          const float term = y[e] * scale * out_scale[r][e] * gate;
          sum[e] = r ? sum[e] + term : term;
        }
      }
      out[t] = pack(sum[0], sum[1]);
      if (t == 0) pin(out[0]), fetch_next();
    }
    store_pairs<H * P>(a.out + (first * H + head) * P, out, count);
  }
};

KERNEL(THREADS, 2) ENTRY(const Args a) {
  const Segment segment(a, a.segments);
  const int head = segment.head;
  const Row row = find_row(a, segment.row, head);
  fill_padding(a.out, row, head, segment.begin, smaller(segment.end, row.span));
  if (segment.begin >= row.length) return;

  State state = {};
  if (a.segments == 1)
    state.load(a, row, head);
  else
    for (int i = 0; i <= segment.index; ++i) state.follow(segment.summaries[i]);

  Output output{a, head};
  walk(shared<Shared>(), state, a, row, head, segment.begin, smaller(segment.end, row.length), output);
}
