// From the partial sums to the norm, the overflow flag and the factor. One block.
#include "training/clip.cuh"

KERNEL(THREADS, 1) ENTRY(const Args a) {
  double sums[4];
  EACH (e, 4) {
    const int block = 4 * thread_index() + e;
    sums[e] = block < a.partial_count ? a.partials[block] : 0;
  }
  const double sum = fold(sums);
  if (thread_index()) return;
  // No product feeds a sum here, so nothing can be fused, and every step is rounded as on a CPU.
  const double scale = a.scale ? *a.scale : 1, norm = sqrt(sum) / scale;
  const double ratio = a.max_norm / (norm + 1e-6), coefficient = ratio < 1 ? ratio : 1;
  const bool finite = sum < 1e300;  // out of reach of finite floats, and false for NaN
  *a.norm = norm;
  *a.overflow = !finite;
  *a.factor = !finite ? 1 : a.unscale ? coefficient / scale : coefficient;
}
