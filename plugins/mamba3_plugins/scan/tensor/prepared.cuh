// How a head is cut into tiles, and the work that all heads share, which prepare.cu does once.
//
// The state dimension is reordered so that the halves of a pair are adjacent, padded with zeros, and cut into
// PANELS of TILE_N columns. The head's width is padded and cut into SLICES of TILE_P. A group of four warps
// handles one slice. A block holds either one slice or all of them.
#pragma once
#include "scan/layer.cuh"
#include "scan/tensor/panels.cuh"

static_assert(P % 2 == 0 && N % 2 == 0 && 4 % R == 0);
using KeyLanes = Lanes<TILE_N>;
using ValueLanes = Lanes<TILE_P>;
constexpr int ROTATING = K ? CEIL_DIV(K, 32) : 1;  // panels that may hold a pair that rotates

constexpr bool ALL_SLICES = THREADS == 128 * SLICES;
DEVICE int slice_index() { return SLICES == 1 ? 0 : ALL_SLICES ? warp_index() / 4 : block_index() % SLICES; }
DEVICE u32 job_index() { return ALL_SLICES ? block_index() : block_index() / SLICES; }

DEVICE bool has_pair(int pair) { return N == PANELS * TILE_N || pair < N / 2; }
DEVICE int key_pair(int panel) { return 32 * panel + KeyLanes::pair(); }
// The first of this lane's two places in the head's width.
DEVICE int value_column() { return slice_index() * TILE_P + 2 * ValueLanes::pair(); }
DEVICE bool has_column(int p) { return P == SLICES * TILE_P || p < P; }

// A pair of a float32 vector of the state dimension, or zeros for padding.
DEVICE Floats<2> load_pair(const float* vector, int pair) {
  if (!has_pair(pair)) return {};
  if (!MIMO) return reinterpret_cast<const Floats<2>*>(vector)[pair];
  return {vector[pair_index(pair, 0)], vector[pair_index(pair, 1)]};
}

struct TensorArgs : PoolArgs {
  Pair* prepared;  // (tokens, G, R, TILE_N / 2) of Prepared
  float* omega;    // (tokens, ROTATING, TILE_N / 2): radians per unit of dt, zero from pair K on
};

// A lane's pair of the normed B in each panel, and then of the normed C.
using Prepared = Vector<Pair, 2 * PANELS>;
DEVICE Prepared* prepared_at(const TensorArgs& a, i64 token, int group) {
  return reinterpret_cast<Prepared*>(a.prepared) + (token * G + group) * R * KeyLanes::PAIRS +
         KeyLanes::pair();
}

DEVICE float* omega_at(const TensorArgs& a, i64 token) {
  return a.omega + token * ROTATING * KeyLanes::PAIRS + KeyLanes::pair();
}
