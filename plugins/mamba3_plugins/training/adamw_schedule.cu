// Counts an update and works out its rates. One thread.
#include "training/adamw.cuh"

KERNEL(THREADS, 1) ENTRY(const Args a) {
  if (thread_index() || *a.overflow) return;
  const i64 done = (*a.updates)++;
  const double progress =
      done < a.steps ? double(done - a.warmup) / fmax(double(a.steps - a.warmup), 1.0) : 1;
  const double left = a.cosine ? (1 + cos(3.141592653589793 * progress)) / 2 : 1 - progress;
  a.rates[0] = done < a.warmup ? a.lr * (done + 1) / a.warmup : a.final_lr + (a.lr - a.final_lr) * left;
  a.rates[1] = 1 / (1 - pow(a.beta1, double(done + 1)));
  a.rates[2] = 1 / sqrt(1 - pow(a.beta2, double(done + 1)));
}
