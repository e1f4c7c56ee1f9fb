// Copies one slot's state to its packed form, as in a snapshot, or back. PIECES blocks for each part.
// Rings must have been flushed before packing, and are left empty by unpacking.
#include "cuda/common.cuh"

// One tensor of a slot is `runs` runs, which lie `stride` floats apart in the pool and together when packed.
struct Part {
  float* pool;  // (slots, runs, stride)
  i64 runs, stride;
  i64 size;    // values in a run; a ring fills the rest of its stride
  i64 half;    // whether the pool holds them in f16
  i64 offset;  // in `packed`
};

struct Args {
  const Part* parts;
  float* packed;
  i64 slot;
  i64 back;
};

KERNEL(THREADS, 1) ENTRY(const Args a) {
  const Part part = a.parts[block_index() / PIECES];
  const i64 first = block_index() % PIECES * THREADS + thread_index();
  for (i64 at = first; at < part.runs * part.stride; at += PIECES * THREADS) {
    float& stored = part.pool[a.slot * part.runs * part.stride + at];
    const i64 run = at / part.stride, index = (at - run * part.stride) * (part.half ? 2 : 1);
    const i64 left = part.size - index;
    float* values = a.packed + part.offset + run * part.size + index;
    if (a.back && part.half) {
      const u32 even = left > 0 ? float_to_f16(values[0]) : 0, odd = left > 1 ? float_to_f16(values[1]) : 0;
      reinterpret_cast<u32&>(stored) = even | odd << 16;
    } else if (a.back) {
      stored = left > 0 ? *values : 0;
    } else if (part.half) {
      const u32 pair = reinterpret_cast<u32&>(stored);
      if (left > 0) values[0] = f16_to_float(pair & 0xffff);
      if (left > 1) values[1] = f16_to_float(pair >> 16);
    } else if (left > 0) {
      *values = stored;
    }
  }
}
