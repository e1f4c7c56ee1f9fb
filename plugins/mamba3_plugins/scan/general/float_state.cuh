// One head's S as the float32 kernels hold it, and how it is read from and written to a pool.
#pragma once
#include "scan/layer.cuh"
#include "scan/general/matrix.cuh"

constexpr int OWN_QUADS = CEIL_DIV(N, 32), N_PADDED = OWN_QUADS * 32, P_PADDED = CEIL_DIV(P, 32) * 32;

struct State : Matrix<P, N> {
  // Call arrive() before the first use.
  DEVICE void fetch(const Row& row) { row.half ? load_halves(row.halves()) : load(row.ssm); }
  DEVICE void arrive(const Row& row) {
    if (row.half) widen_halves();
  }
  DEVICE void put(const Row& row, u32 steps) const {
    if (!row.half) return store(row.ssm);
    store_halves(row.halves(), [&](float x, int index) { return dithered(x, index, steps); });
  }
};
