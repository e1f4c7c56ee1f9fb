// Norms B and C and activates the angles: TILE_N / 2 lanes for each (token, group, rank).
#include "scan/tensor/prepared.cuh"

struct Args : TensorArgs {};

KERNEL(THREADS, 1) ENTRY(const Args a) {
  const i64 job = (i64(block_index()) * THREADS + thread_index()) / KeyLanes::PAIRS, token = job / (G * R);
  const int group = job / R % G, r = job % R;
  const bool real = token < (a.starts ? a.time : a.batch * a.time);
  const T* from = a.proj + (real ? token : 0) * WIDTH;

  Prepared pairs;
  EACH (c, 2) {
    float x[PANELS][2] = {}, squares = 0;
    EACH (i, PANELS)
      EACH (half, 2) {
        if (has_pair(key_pair(i)))
          x[i][half] = widen(from[(c ? AT_C : AT_B) + (r * G + group) * N + pair_index(key_pair(i), half)]);
        squares = fmaf(x[i][half], x[i][half], squares);
      }
    const float scale = norm_scale<KeyLanes::PAIRS>(squares);
    EACH (i, PANELS) {
      const Floats<2> weight = load_pair(a.params + (c ? C_NORM : B_NORM), key_pair(i));
      pairs[c * PANELS + i] = pair_of(x[i][0] * (scale * weight[0]), x[i][1] * (scale * weight[1]));
    }
  }
  if (!real) return;
  prepared_at(a, token, group)[r * KeyLanes::PAIRS] = pairs;
  if (group == 0 && r == 0)
    EACH (i, ROTATING)
      omega_at(a, token)[32 * i] = key_pair(i) < K ? PI * tanhf(widen(from[AT_ANGLES + key_pair(i)])) : 0;
}
