// Reads every head's dq or dk once, and sums them two ways: over tokens for the biases, and over heads, then
// back through the RMS norm, for B and C. One block for each (run of tokens, group, rank, B or C).
#include "scan/gradients/backward.cuh"

struct Args : LayerArgs {
  T *d_proj, *d_qk;
  float *bias_sums, *norm_sums;
};

constexpr int OWN = CEIL_DIV(N_LANES, 32), PLACES = 32 * OWN, TOKENS = NORM_TOKENS / WARPS;  // of a warp
// A lane's elements. As words where they fill some, which keeps them packed while they are loaded.
struct alignas((OWN & -OWN) * sizeof(T) < 16 ? (OWN & -OWN) * sizeof(T) : 16) Run {
#if DTYPE != F32 && N_LANES % 64 == 0
  u32 words[OWN / 2];
  DEVICE float operator[](int e) const { return e % 2 ? high(words[e / 2]) : low(words[e / 2]); }
#else
  T at[OWN];
  DEVICE float operator[](int e) const { return widen(at[e]); }
#endif
};

// Writes the sums over the block's warps to to[h * stride + column], for h < count. Calls alternate between
// two buffers, so that each needs one barrier.
DEVICE void write_sums(float* to, int stride, int count, const float (&own)[NORM_HEADS][OWN], int turn) {
  auto& sums = shared<float[2][WARPS][NORM_HEADS * PLACES]>()[turn % 2];
  EACH (h, NORM_HEADS)
    EACH (e, OWN) sums[warp_index()][h * PLACES + lane_index() * OWN + e] = own[h][e];
  sync_block();
  for (u32 i = thread_index(); i < smaller(count, NORM_HEADS) * PLACES; i += THREADS) {
    float sum = 0;
    EACH (warp, WARPS) sum += sums[warp][i];
    if (const int column = column_at(i % PLACES); column < N) to[i / PLACES * stride + column] = sum;
  }
}

KERNEL(THREADS, OWN <= 4 ? 4 : 1) ENTRY(const Args a) {
  const i64 job = block_index(), run = job / (2 * R * G), first = run * NORM_TOKENS + warp_index() * TOKENS;
  const int r = job / 2 % R, is_q = job % 2, group = job / (2 * R) % G;
  int column[OWN];
  EACH (e, OWN) column[e] = column_at(lane_index() * OWN + e);
  bool real[TOKENS];
  const float padding = is_padding(a, first + lane_index());
  EACH (t, TOKENS) real[t] = shuffle(padding, t) == 0;
  const bool inside = N_LANES >= 32 || lane_index() < N_LANES;

  float d_normed[TOKENS][OWN] = {};
  constexpr int HEADS = H / G, TURNS = CEIL_DIV(HEADS, NORM_HEADS);
  Run runs[NORM_HEADS * SLICES][TOKENS];
  const auto fetch = [&](int turn) {
    const T* from = d_qk_at(a, first, group * HEADS + turn * NORM_HEADS, is_q, r) + lane_index() * OWN;
    EACH (h, NORM_HEADS * SLICES)
      EACH (t, TOKENS) {
        const bool wanted =
            real[t] && inside && (HEADS % NORM_HEADS == 0 || turn * NORM_HEADS + h / SLICES < HEADS);
        runs[h][t] = wanted ? *reinterpret_cast<const Run*>(from + t * R * D_QK_ROW + h * D_QK_SLICE) : Run{};
      }
  };
  fetch(0);
  for (int turn = 0; turn < TURNS; ++turn) {
    float d_bias[NORM_HEADS][OWN] = {};
    EACH (h, NORM_HEADS * SLICES)
      EACH (t, TOKENS)
        EACH (e, OWN) d_bias[h / SLICES][e] += runs[h][t][e], d_normed[t][e] += runs[h][t][e];
    if (turn + 1 < TURNS) fetch(turn + 1);
    const int at = (is_q ? C_BIAS : B_BIAS) + ((group * HEADS + turn * NORM_HEADS) * R + r) * N;
    write_sums(a.bias_sums + run * B_NORM + at, R * N, HEADS - turn * NORM_HEADS, d_bias, turn);
  }
  EACH (e, OWN)
    if (N != PLACES && column[e] >= N)
      EACH (t, TOKENS) d_normed[t][e] = 0;  // nothing wrote these places

  float weight[OWN], d_weight[NORM_HEADS][OWN] = {};
  const i64 at = first * WIDTH + (is_q ? AT_C : AT_B) + (r * G + group) * N;
  EACH (e, OWN) weight[e] = column[e] < N ? a.params[(is_q ? C_NORM : B_NORM) + column[e]] : 0;
  T raw[TOKENS][OWN];
  EACH (t, TOKENS)
    EACH (e, OWN) raw[t][e] = real[t] && column[e] < N ? a.proj[at + t * WIDTH + column[e]] : 0;
  EACH (t, TOKENS) {
    if (!real[t]) continue;
    float x[OWN], squares = 0, along = 0;
    EACH (e, OWN) x[e] = widen(raw[t][e]), squares += x[e] * x[e], along += x[e] * d_normed[t][e] * weight[e];
    const float scale = norm_scale(squares);
    along = MAMBA2 ? 0 : lane_sum(along) / N * scale * scale;
    EACH (e, OWN) {
      d_weight[0][e] += d_normed[t][e] * x[e] * scale;
      if (column[e] < N)
        a.d_proj[at + t * WIDTH + column[e]] = narrow(scale * (d_normed[t][e] * weight[e] - x[e] * along));
    }
  }
  write_sums(a.norm_sums + (((run * G + group) * R + r) * 2 + is_q) * N, 0, 1, d_weight, TURNS);
}
