// Moves the loss scale after a step. One thread.
#include "cuda/common.cuh"

struct Args {
  const float* overflow;
  float* scale;
  i64* streaks;  // clean steps since the scale last moved, and overflows in a row at the floor
  double growth;
  double backoff;
  i64 interval;
  double lowest;
  double highest;
};

KERNEL(THREADS, 1) ENTRY(const Args a) {
  if (thread_index()) return;
  const double scale = *a.scale;
  if (*a.overflow) {
    a.streaks[0] = 0;
    a.streaks[1] = scale <= a.lowest ? a.streaks[1] + 1 : 0;
    *a.scale = fmax(scale * a.backoff, a.lowest);
    return;
  }
  a.streaks[1] = 0;
  if (++a.streaks[0] >= a.interval) {
    a.streaks[0] = 0;
    *a.scale = fmin(scale * a.growth, a.highest);
  }
}
