// Copies between device memory and pinned host memory, either way. Both addresses are multiples of 16.
// In a CUDA graph this is quicker than a small copy node, which hands over to a copy engine and back.
#include "cuda/common.cuh"

using u8 = unsigned char;

struct Args {
  const u8* source;
  u8* target;
  i64 bytes;
};

KERNEL(THREADS, 1) ENTRY(const Args a) {
  const i64 at = 16 * (i64(block_index()) * THREADS + thread_index());
  if (at + 16 <= a.bytes)
    *reinterpret_cast<Words<4>*>(a.target + at) = *reinterpret_cast<const Words<4>*>(a.source + at);
  else
    for (i64 i = at; i < a.bytes; ++i) a.target[i] = a.source[i];
}
