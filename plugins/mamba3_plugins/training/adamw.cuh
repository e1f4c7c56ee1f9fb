// AdamW over flat float32 buffers. After an overflow, neither of its kernels writes anything.
#pragma once
#include "cuda/common.cuh"

struct Args {
  const float* overflow;
  const float* factor;  // of the gradients: unscales and clips them
  const float* gradients;
  float* weights;
  float* mean;
  float* variance;
  i64 count;    // a multiple of 4
  i64 decayed;  // likewise: how many of the leading weights decay
  i64* updates;
  double* rates;  // of this update: the learning rate, and the two bias corrections
  double lr;
  double final_lr;
  i64 warmup;
  i64 steps;
  i64 cosine;  // else linear
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
};
