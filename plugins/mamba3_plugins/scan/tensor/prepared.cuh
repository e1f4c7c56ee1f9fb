// The layout of the work that all heads share, which prepare.cu does once for the tensor-core kernels.
//
// The state dimension is reordered so that the halves of a pair share a word, and cut into panels of 32
// pairs. Lane l always handles pair l of each panel.
#pragma once
#include "scan/layer.cuh"

struct TensorArgs : PoolArgs {
  u32* prepared;
  float* omega;
};

constexpr int PANELS = N / 64;
constexpr int TURNING = K ? CEIL_DIV(K, 32) : 1;  // panels that may hold a pair that turns

// `prepared` is (tokens, G, R, 32) of these: the normed B of each panel, then the normed C.
using Prepared = Words<2 * PANELS>;
DEVICE Prepared* prepared_at(const TensorArgs& a, i64 token, int group) {
  return reinterpret_cast<Prepared*>(a.prepared) + (token * G + group) * R * 32 + lane_index();
}

// `omega` is (tokens, TURNING, 32): radians per unit of dt, zero from pair K on.
DEVICE float* omega_at(const TensorArgs& a, i64 token) {
  return a.omega + token * TURNING * 32 + lane_index();
}
