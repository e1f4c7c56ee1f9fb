// Norms B and C and activates the angles: one warp for each (token, group, rank).
#include "scan/tensor/prepared.cuh"

struct Args : TensorArgs {};

KERNEL(THREADS, 1) ENTRY(const Args a) {
  const i64 job = i64(block_index()) * (THREADS / 32) + warp_index(), token = job / (G * R);
  const int group = job / R % G, r = job % R;
  if (token >= (a.starts ? a.time : a.batch * a.time)) return;
  const T* from = a.proj + token * WIDTH;

  Prepared words;
  EACH (c, 2) {
    float x[PANELS][2], squares = 0;
    EACH (i, PANELS)
      EACH (half, 2) {
        x[i][half] =
            widen(from[(c ? AT_C : AT_B) + (r * G + group) * N + pair_index(32 * i + lane_index(), half)]);
        squares = fmaf(x[i][half], x[i][half], squares);
      }
    const float scale = norm_scale(squares);
    EACH (i, PANELS) {
      EACH (half, 2)
        x[i][half] *= scale * a.params[(c ? C_NORM : B_NORM) + pair_index(32 * i + lane_index(), half)];
      words[c * PANELS + i] = pack(x[i][0], x[i][1]);
    }
  }
  prepared_at(a, token, group)[r * 32] = words;

  if (group == 0 && r == 0)
    EACH (i, TURNING) {
      const int j = 32 * i + lane_index();
      omega_at(a, token)[32 * i] = j < K ? PI * tanhf(widen(from[AT_ANGLES + j])) : 0;
    }
}
