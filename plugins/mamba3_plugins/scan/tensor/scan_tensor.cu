// The tensor-core forward scan: one block for each (row, segment, head).
#include "scan/tensor/chunk_scan.cuh"

struct Args : SegmentArgs {
  T* out;  // (tokens, H, P)
};

// SiLU(2 x).
DEVICE float gate_of(float x) { return PARTS > 1 ? 2 * x * gate_sigmoid(2 * x) : fmaf(x, fast_tanh(x), x); }

struct Output {
  const Args& a;
  const int head;
  Floats<2> gate_scale[R], out_scale[R];
  ValuePairs z;

  DEVICE Output(const Args& a, int head) : a(a), head(head) {
    EACH (r, R) {
      gate_scale[r] = mimo_pair(a, MIMO_Z, head, r), out_scale[r] = mimo_pair(a, MIMO_O, head, r);
      EACH (e, 2) {
        gate_scale[r][e] *= 0.5f;
        if (OUT_NORM) out_scale[r][e] *= parameter_pair(a, Y_NORM + head * P)[e];
      }
    }
  }

  DEVICE void start(int, const State&) {}
  DEVICE void fetch(i64 first, int count) {
    load_pairs<WIDTH>(z, a.proj + first * WIDTH + AT_Z + head * P, count);
  }

  // Gates and sums the ranks of the warp's first `count` tokens.
  DEVICE void finish(Shared& s, int, i64 first, int count, auto fetch_next) {
    ValuePairs out;
    EACH (t, ValueLanes::TOKENS) {
      float sum[2];
      EACH (r, R) {
        const Floats<2> y = s.normed_y(t * R + r);
        EACH (e, 2) {
          const float gate = MAMBA2 ? 1 : gate_of((e ? high(z[t]) : low(z[t])) * gate_scale[r][e]);
          const float term = y[e] * out_scale[r][e] * gate;
          sum[e] = r ? sum[e] + term : term;
        }
      }
      out[t] = pair_of(sum[0], sum[1]);
      if (t == 0) pin(out[0]), fetch_next();
    }
    store_pairs<H * P>(a.out + (first * H + head) * P, out, count);
  }
};

KERNEL(THREADS, RESIDENT_BLOCKS) ENTRY(const Args a) {
  const Segment segment(a, a.segments);
  const Row row = find_row(a, segment.row, segment.head);
  fill_padding(a.out, row, segment.head, segment.begin, smaller(segment.end, row.span));
  Output output(a, segment.head);
  scan_chunks(a, segment, row, output);
}
