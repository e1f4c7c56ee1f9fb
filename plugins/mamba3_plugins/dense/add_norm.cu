// residual += input, if there is one; out = norm(residual). One block a row.
#include "dense/dense.cuh"

struct Args {
  const T* input;       // (rows, COLUMNS), like the next three; or null
  const float* before;  // where the residual comes from, if not from `residual`
  float* residual;
  T* out;
  const float *norm_weight, *norm_bias;  // (COLUMNS); the bias is for LayerNorm only
};

KERNEL(THREADS, 1) ENTRY(const Args a) {
  allow_next_launch();
  await_previous_launch();
  const i64 first = i64(block_index()) * COLUMNS;
  Spread x, weight;
  x.load((a.before ? a.before : a.residual) + first);
  weight.load(a.norm_weight);
  if (a.input) {
    Vector<T, RUN> added[OWN_RUNS];
    EACH (i, OWN_RUNS)
      if (inside(i)) added[i] = reinterpret_cast<const Vector<T, RUN>*>(a.input + first)[own_run(i)];
    EACH (i, OWN_RUNS) {
      if (!inside(i)) continue;
      EACH (e, RUN) x.run[i][e] += widen(added[i][e]);
      reinterpret_cast<Floats<RUN>*>(a.residual + first)[own_run(i)] = x.run[i];
    }
  }
  normalise(a.out + first, 0, {x}, weight, a.norm_bias, shared<float[2][WARPS]>());
}
