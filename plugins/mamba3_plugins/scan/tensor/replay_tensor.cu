// The tensor-core route's forward walk of the backward pass: dz, dy, and the state at each chunk's start.
#include "scan/tensor/tensor_backward.cuh"
#include "scan/tensor/walk.cuh"

struct Args : TensorArgs {
  const T* d_out;
  T *d_proj, *d_qk;
  float *saved_theta, *row_sums;
};

struct Replay {
  const Args& a;
  const Row& row;
  const int head;
  GateGradients sums;
  u32 d_out[WARP_TOKENS];

  DEVICE void start(int begin, const State& state) {
    if (warp_index() == 0)
      EACH (i, TURNING) theta_at(a, span_of(row, begin), head)[32 * i] = state.theta[i];
  }

  DEVICE void fetch(i64 first, int count) {
    load_pairs<H * P>(d_out, a.d_out + (first * H + head) * P, count);
  }

  template <class Fetch>
  DEVICE void finish(Shared& s, int begin, const u32 (&z)[WARP_TOKENS], i64 first, int count,
                     Fetch fetch_next) {
    T* saved = saved_at(a, row, begin, head);
    each_saved_piece<PANELS>(s.ssm, saved, [](Words<4>* own, Words<4>* kept) { *kept = *own; });
    T* dy = saved + i64(16 * warp_index()) * D_QK_ROW + 64 * PANELS + 2 * lane_index();
    GateParameters parameters;
    parameters.load(a, head);
    u32 d_z[WARP_TOKENS];
    EACH (t, WARP_TOKENS) {
      Own dz;
      EACH (r, R) {
        const Floats<2> pair = y_pair(s.chunk, warp_index() * 16 + t * R + r, lane_index());
        Own y = {pair[0], pair[1]};
        sums.add(parameters, r, y, {low(z[t]), high(z[t])}, {low(d_out[t]), high(d_out[t])}, dz);
        *reinterpret_cast<u32*>(dy + (t * R + r) * D_QK_ROW) = pack(y[0], y[1]);
      }
      d_z[t] = pack(dz[0], dz[1]);
      if (t == 0) pin(d_z[0]), fetch_next();
    }
    store_pairs<WIDTH>(a.d_proj + first * WIDTH + AT_Z + head * P, d_z, count);
  }
};

KERNEL(THREADS, 2) ENTRY(const Args a) {
  const int head = block_index() % H;
  const Row row = find_row(a, block_index() / H, head);
  Replay replay{a, row, head, {}};
  if (row.length) {
    State state;
    state.load(a, row, head);
    walk(shared<Shared>(), state, a, row, head, 0, row.length, replay);
  }
  replay.sums.store(a, block_index() / H, head);
}
