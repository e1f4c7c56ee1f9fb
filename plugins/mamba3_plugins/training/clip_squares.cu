// partials[block] = the sum of the squares in the block's lanes.
#include "training/clip.cuh"

KERNEL(THREADS, 4) ENTRY(const Args a) {
  double sums[4] = {};
  const auto add = [&](int lane, double x) { sums[lane] += x * x; };
  const auto add_four = [&](const Floats<4> x) {
    EACH (e, 4) add(e, x[e]);
  };
  visit(a, add_four, add);
  const double sum = fold(sums);
  if (thread_index() == 0) a.partials[block_index()] = sum;
}
