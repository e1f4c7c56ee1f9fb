// values *= factor. A factor of 1 writes nothing.
#include "training/clip.cuh"

KERNEL(THREADS, 4) ENTRY(const Args a) {
  const float factor = *a.factor;
  if (factor == 1) return;
  const auto four = [&](Floats<4>& values) {
    Floats<4> x = values;
    EACH (e, 4) x[e] *= factor;
    values = x;
  };
  visit(a, four, [&](int, float& x) { x *= factor; });
}
