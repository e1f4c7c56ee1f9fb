// The tokens that a head has taken in, and has not yet added to the S in memory.
//
// At a large batch, a step's time is the traffic of S. So a pool may keep a ring after each head's S, which
// is then written only every RING-th token. With U as in layer.cuh, the true state is
//   exp(log_decay) S + weight[0] U_last + sum over j < count of weight[1 + j] U_j,
// where the last token is the one in the pool's k and v. All zeros is an empty ring.
#pragma once
#include "scan/general/float_state.cuh"

struct alignas(16) Token {
  float k[R][N_PADDED], x[P_PADDED];  // zero past N and P
};
constexpr int TOKEN_PIECES = sizeof(Token) / 16;

struct Ring {
  u32 steps;  // flushing rounds it up to the next multiple of RING
  int count;
  float log_decay, weight[29];

  // There follow, for MIMO, a copy of mimo_x, so that flushing needs no weights, and then the tokens.
  DEVICE float* mimo_x() { return reinterpret_cast<float*>(this + 1); }
  DEVICE Words<4>* pieces(int token) {
    return reinterpret_cast<Words<4>*>(mimo_x() + MIMO * R * P_PADDED) + token * TOKEN_PIECES;
  }
};
static_assert(RING <= 29 &&
              sizeof(Ring) + 4 * MIMO * R * P_PADDED + (RING - 1) * sizeof(Token) == 4 * RING_FLOATS);

DEVICE Ring& ring_of(const Row& row) { return *reinterpret_cast<Ring*>(row.ssm + row.ssm_floats()); }

// Never more than there is room for, whatever the memory holds.
DEVICE int ring_count(const Row& row) {
  const u32 count = row.has_ring ? ring_of(row).count : 0;
  return count < RING ? count : RING - 1;
}

// Tokens on their way into S: a new one, the last one, and then the ring's.
enum { NEW, LAST, OLDER };
struct alignas(16) Pending {
  Token token[RING + 1];
  float mimo_x[MIMO ? R : 1][P_PADDED];
  float weight[RING + 1];

  DEVICE float value_scale(int r, int p) const { return MIMO ? mimo_x[r][p] : 1; }

  // The last token, the ring's, and mimo_x from rows `stride` apart, by the upper half of the block's
  // threads. They are there after await_copies() and a barrier.
  DEVICE void fetch(const Row& row, int count, const float* scales, int stride) {
    if (fetcher() < 0) return;
    fetch_rows<R, N>(token[LAST].k[0], row.k, H * N);
    fetch_rows<1, P>(token[LAST].x, row.v, 0);
    if (MIMO) fetch_rows<R, P>(mimo_x[0], scales, stride);
#pragma unroll 1
    for (int i = fetcher(); i < count * TOKEN_PIECES; i += THREADS / 2)
      copy_async(reinterpret_cast<Words<4>*>(token + OLDER) + i, ring_of(row).pieces(0) + i);
  }

  static DEVICE int fetcher() { return thread_index() - THREADS / 2; }

  template <int ROWS, int SIZE>
  static DEVICE void fetch_rows(float* to, const float* from, int stride) {
    constexpr int PADDED = CEIL_DIV(SIZE, 32) * 32, RUN = SIZE % 32 || N % 2 ? 1 : 4;
    for (u32 i = RUN * fetcher(); i < ROWS * PADDED; i += RUN * THREADS / 2) {
      const float* at = from + i / PADDED * stride + i % PADDED;
      if (RUN == 4)
        copy_async(to + i, at);
      else
        to[i] = i % PADDED < SIZE ? *at : 0;
    }
  }

  // Decays S, and adds tokens [first, end) to it. Unrolled, this would spill.
  DEVICE void add_to(State& state, float log_decay, int first, int end) const {
    state.scale(expf(log_decay));
#pragma unroll 1
    for (int t = first; t < end; ++t)
#pragma unroll 1
      for (int r = 0; r < R; ++r)
        state.add_outer([&](int p) { return weight[t] * token[t].x[p] * value_scale(r, p); }, token[t].k[r]);
  }
};
