// For a node that takes state in and gives it out: copies it to the outputs, where the scan then updates it.
// A part that the host has bound to one address for both is left alone.
#include "cuda/common.cuh"

struct Args {
  const float *first_angle, *first_ssm, *first_k, *first_v;
  float *angle, *ssm, *k, *v;
  i64 angle_floats, ssm_floats, k_floats, v_floats;  // of the whole batch
  i64 blocks;
};

DEVICE void copy(float* to, const float* from, i64 floats, i64 blocks) {
  if (to == from) return;
#pragma unroll 4
  for (i64 i = i64(block_index()) * THREADS + thread_index(); i < floats; i += blocks * THREADS)
    to[i] = from[i];
}

KERNEL(THREADS, 1) ENTRY(const Args a) {
  copy(a.ssm, a.first_ssm, a.ssm_floats, a.blocks);
  copy(a.k, a.first_k, a.k_floats, a.blocks);
  copy(a.v, a.first_v, a.v_floats, a.blocks);
  copy(a.angle, a.first_angle, a.angle_floats, a.blocks);
}
