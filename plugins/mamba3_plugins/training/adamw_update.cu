// One update of four weights a thread.
#include "training/adamw.cuh"

KERNEL(THREADS, 4) ENTRY(const Args a) {
  const i64 run = i64(block_index()) * THREADS + thread_index();
  if (4 * run >= a.count || *a.overflow) return;
  const auto at = [&](const float* buffer) -> Floats<4>& { return ((Floats<4>*)buffer)[run]; };
  const Floats<4> gradients = at(a.gradients);
  Floats<4> weights = at(a.weights), mean = at(a.mean), variance = at(a.variance);
  const float factor = *a.factor, step = a.rates[0] * a.rates[1], correction = a.rates[2], eps = a.eps;
  const float kept = 4 * run < a.decayed ? 1 - a.rates[0] * a.weight_decay : 1;
  const float share1 = 1 - a.beta1, share2 = 1 - a.beta2;
  EACH (e, 4) {
    const float g = gradients[e] * factor;
    mean[e] += share1 * (g - mean[e]);
    variance[e] += share2 * (g * g - variance[e]);
    weights[e] = kept * weights[e] - step * mean[e] / (sqrtf(variance[e]) * correction + eps);
  }
  at(a.weights) = weights, at(a.mean) = mean, at(a.variance) = variance;
}
