// The backward pass at the two ends of a row, for one (row, head) a block: the incoming k and v enter through
// the first token's carry, and the outgoing angle, k and v are the last token's.
#include "scan/gradients/backward.cuh"

struct Args : PoolArgs {
  const float *first_k, *first_v;  // of the incoming state
  const float *d_last_angle, *d_last_ssm, *d_last_k, *d_last_v;
  float *d_first_angle, *d_first_ssm, *d_first_k, *d_first_v, *row_sums;
  T *d_proj, *d_qk;
  Ends* ends;
  i64 segments;
};

KERNEL(THREADS, 4) ENTRY(const Args a) {
  const i64 at = block_index(), index = at / H;
  const int head = at % H, thread = thread_index();
  const Row row = find_row(a, index, head);  // the outgoing state
  const i64 at_k = (index * R * H + head) * N, last = row.first + row.length - 1;
  if (row.length == 0) {
    for (int j = thread; j < K; j += THREADS) a.d_first_angle[at * K + j] = a.d_last_angle[at * K + j];
    for (int p = thread; p < P; p += THREADS) a.d_first_v[at * P + p] = a.d_last_v[at * P + p];
    for (int r = 0; r < R; ++r)
      for (int n = thread; n < N; n += THREADS)
        a.d_first_k[at_k + r * H * N + n] = a.d_last_k[at_k + r * H * N + n];
    return;
  }
  Ends& ends = ends_at(a, index, head);

  const float carry = activate(load_gates(a.proj + row.first * WIDTH, head), a.params[DT_BIAS + head]).carry;
  const float *d_ssm = a.d_first_ssm + at * P * N, *x = a.first_v + at * P;
  for (int i = thread; i < R * N; i += THREADS) {
    float sum = 0;
    for (int p = 0; p < P; ++p) sum = fmaf(d_ssm[p * N + i % N], x[p] * mimo(a, MIMO_X, head, i / N, p), sum);
    a.d_first_k[at_k + i / N * H * N + i % N] = carry * sum;
  }
  float d_carry = 0, dot = 0;
  for (int first = 0; first < P; first += THREADS / 4) {  // four lanes to a row of S
    const int p = smaller(first + thread / 4, P - 1);
    const bool writes = first + thread / 4 < P && thread % 4 == 0;
    float dx = 0;
    for (int r = 0; r < R; ++r) {
      float sum = 0;
      for (int n = thread % 4; n < N; n += 4)
        sum = fmaf(d_ssm[p * N + n], a.first_k[at_k + r * H * N + n], sum);
      sum = lane_sum<4>(sum);
      dx = fmaf(sum, mimo(a, MIMO_X, head, r, p), dx);
      if (MIMO && writes)
        row_sums_at(a, index * a.segments, 0)[MIMO_X + (head * R + r) * P + p] += carry * sum * x[p];
    }
    if (writes) a.d_first_v[at * P + p] = carry * dx, d_carry = fmaf(dx, x[p], d_carry);
  }

  const float *d_last = a.d_last_ssm + at * P * N, *d_k = a.d_last_k + at_k;
  for (int i = thread; i < P * N; i += THREADS) dot = fmaf(row.ssm[i], d_last[i], dot);
  for (int j = thread; j < K; j += THREADS) {
    const int u = pair_index(j, 0), w = pair_index(j, 1);
    float of_ssm = 0, d_theta = a.d_last_angle[at * K + j];
    for (int i = 0; i < P * N; i += N)
      of_ssm += cross(row.ssm[i + u], row.ssm[i + w], d_last[i + u], d_last[i + w]);
    for (int i = 0; i < R * H * N; i += H * N)
      d_theta += cross(row.k[i + u], row.k[i + w], d_k[i + u], d_k[i + w]);
    ends.last.cross[j] = of_ssm, ends.d_last_theta[j] = d_theta;
  }
  for (int i = thread; i < R * N_LANES; i += THREADS) {
    const int r = i / N_LANES, column = column_at(i % N_LANES);
    T& dk = d_qk_at(a, last, head, false, r)[i % N_LANES];
    if (column < N) dk = narrow(widen(dk) + rotated_back(d_k + r * H * N, row.angle, column));
  }
  for (int p = thread; p < P; p += THREADS) {
    T& dx = a.d_proj[last * WIDTH + AT_X + head * P + p];
    dx = narrow(widen(dx) + a.d_last_v[at * P + p]);
  }

  auto& scratch = shared<float[2][WARPS]>();
  d_carry = block_sum(d_carry, scratch[0]), dot = block_sum(dot, scratch[1]);
  if (thread == 0) ends.d_first_carry = d_carry, ends.last.dot = dot;
}
