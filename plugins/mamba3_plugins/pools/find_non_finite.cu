// Tells for each row whether it holds NaN or infinity. One block a row.
#include "cuda/common.cuh"

struct Args {
  const u16* values;  // (rows, size) floats, each `halves` 16-bit words long
  int* found;         // (rows): set to 1 for such a row, and otherwise left as it is
  i64 size;
  i64 halves;
  i64 exponent;  // its bits in a float's last word
};

KERNEL(THREADS, 1) ENTRY(const Args a) {
  const u16* row = a.values + block_index() * a.size * a.halves;
  bool any = false;
  for (i64 i = thread_index(); i < a.size; i += THREADS)
    any |= (row[(i + 1) * a.halves - 1] & a.exponent) == a.exponent;
  if (any) a.found[block_index()] = 1;
}
