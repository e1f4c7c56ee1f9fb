// The tensor-core backward pass begins by running the scan again, for dz, dy, and the state at each chunk's
// start. One block for each (row, segment, head).
#include "scan/tensor/tensor_backward.cuh"
#include "scan/tensor/chunk_scan.cuh"

struct Args : BackwardArgs {
  const T* d_out;
  T* d_proj;
  float* row_sums;
};

struct Replay {
  const Args& a;
  const Segment& segment;
  const Row& row;
  GateGradients sums;
  GateParameters parameters;
  ValuePairs z, d_out;

  DEVICE void start(int begin, const State& state) {
    if (thread_index() < KeyLanes::PAIRS)
      EACH (i, ROTATING) theta_at(a, segment, row, begin)[32 * i] = state.theta[i];
  }

  DEVICE void fetch(i64 first, int count) {
    load_pairs<WIDTH>(z, a.proj + first * WIDTH + AT_Z + segment.head * P, count);
    load_pairs<H * P>(d_out, a.d_out + (first * H + segment.head) * P, count);
  }

  DEVICE void finish(Shared& s, int begin, i64 first, int count, auto fetch_next) {
    const Saved saved(a, segment, row, begin);
    saved.write(s.slice().ssm);
    ValuePairs d_z;
    Own d_normed[ValueLanes::ROWS];
    EACH (t, ValueLanes::TOKENS) {
      Own dz;
      EACH (r, R) {
        const int at = t * R + r;
        const Floats<2> y = s.normed_y(at);
        [[maybe_unused]] const float dot = sums.add(parameters, r, y.item, {low(z[t]), high(z[t])},
                                                    {low(d_out[t]), high(d_out[t])}, dz, d_normed[at]);
#if OUT_NORM
        if (const float sum = lane_sum<ValueLanes::PAIRS>(dot); ValueLanes::pair() == 0)
          s.dots.write(ValueLanes::row() + at, sum);
#else
        saved.write_dy(at, d_normed[at]);
#endif
      }
      d_z[t] = pair_of(dz[0], dz[1]);
      if (t == 0 && !OUT_NORM) pin(d_z[0]), fetch_next();
    }
    store_pairs<WIDTH>(a.d_proj + first * WIDTH + AT_Z + segment.head * P, d_z, count);
#if OUT_NORM
    fetch_next();
    s.dots.publish();
    EACH (at, ValueLanes::ROWS) {
      through_norm(d_normed[at], s.normed_y(at).item, s.y_scale(at), s.dots.mean(ValueLanes::row() + at));
      saved.write_dy(at, d_normed[at]);
    }
#endif
  }
};

KERNEL(THREADS, RESIDENT_BLOCKS) ENTRY(const Args a) {
  const Segment segment(a, a.segments);
  const Row row = find_row(a, segment.row, segment.head);
  Replay replay{a, segment, row, {}};
  replay.parameters.load(a, segment.head);
  scan_chunks(a, segment, row, replay);
  replay.sums.store(a, job_index() / H, segment.head);
}
