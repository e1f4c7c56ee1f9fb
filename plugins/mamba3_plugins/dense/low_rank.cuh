// LoRA for a batch whose rows have different adapters: out = up^T (down input), as two kernels.
//
// A block takes up to TOKENS tokens of one row, so it has one adapter. In decoding the time goes to launches,
// so a block has its factors on their way into registers before it waits for the launch that makes its input.
// Every block waits, even with nothing to do: a later launch takes its end for the end of all before it.
#pragma once
#include "cuda/common.cuh"

// One adapter's part of one linear layer. Rows are padded with zeros to a multiple of PADDING elements.
struct Factors {
  const T *down, *up;  // (rank, inputs) and (rank, outputs)
  i64 rank;            // 0 for the base model, and where an adapter leaves the layer alone
};

struct Args {
  const Factors* table;  // by adapter
  const int* adapters;   // (rows); complete before the previous launch starts, as is the table
  const T* input;        // (rows, time, inputs)
  float* low;            // (rows, time, ranks)
  T* out;                // (rows, time, outputs)
  i64 time, inputs, outputs;
  i64 ranks;  // a multiple of 16, and at least every adapter's rank
};

constexpr int PIECE = 16 / sizeof(T), PADDING = 8;

DEVICE int padded(int columns) { return CEIL_DIV(columns, PADDING) * PADDING; }

DEVICE float element(const Words<4>& words, int e) {
  return DTYPE == F32 ? as_float(words[e % 4]) : e % 2 ? high(words[e / 2]) : low(words[e / 2]);
}

// This block's tokens, and which of their `parts` blocks it is.
struct Share {
  Factors factors;
  i64 first;
  int tokens, part;
};

DEVICE Share share_of(const Args& a, u32 parts) {
  const u32 groups = CEIL_DIV(u32(a.time), TOKENS), group = block_index() / parts;
  const int row = group / groups, start = group % groups * TOKENS;
  return {a.table[a.adapters[row]], row * a.time + start, smaller(TOKENS, a.time - start),
          int(block_index() % parts)};
}
