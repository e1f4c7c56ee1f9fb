// For a graph that takes state in and gives it out: moves rows between a pool's slots and a batch.
// PIECES blocks for each (part, row). A row whose slot is negative reads zeros and writes nothing.
#include "cuda/common.cuh"

struct Part {
  float* pool;    // (capacity, size)
  float* before;  // (rows, size), the graph's input
  float* after;   // (rows, size), its output
  i64 size;
};

struct Args {
  const Part* parts;
  const int* slots;  // (rows)
  i64 rows;
  i64 back;
};

KERNEL(THREADS, 1) ENTRY(const Args a) {
  const i64 piece = block_index() % PIECES, row = block_index() / PIECES % a.rows, slot = a.slots[row];
  const Part part = a.parts[block_index() / PIECES / a.rows];
  for (i64 i = piece * THREADS + thread_index(); i < part.size; i += PIECES * THREADS) {
    if (!a.back)
      part.before[row * part.size + i] = slot < 0 ? 0.0f : part.pool[slot * part.size + i];
    else if (slot >= 0)
      part.pool[slot * part.size + i] = part.after[row * part.size + i];
  }
}
