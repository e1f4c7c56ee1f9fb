// The numbers that the tensor-core kernels work in.
//
// Tensor cores take 16-bit operands. A float32 operand is split into a sum of PARTS bf16 numbers, each
// holding eight more bits, and a product is the sum of the parts' products. Three parts keep all of float32's
// digits.
#pragma once
#include "cuda/common.cuh"

constexpr bool EXACT = PARTS == 3;

// Two adjacent elements of type T, and the words that they become as an operand.
struct Parts {
  u32 word[PARTS];
};

#if DTYPE == F32
using Pair = Floats<2>;
DEVICE float low(const Pair& pair) { return pair[0]; }
DEVICE float high(const Pair& pair) { return pair[1]; }
DEVICE Pair pair_of(float first, float second) { return {first, second}; }
DEVICE Pair pair_of_elements(T first, T second) { return {first, second}; }
DEVICE T element_of(const Pair& pair, int e) { return pair[e]; }
DEVICE Pair add_pairs(const Pair& x, const Pair& y) { return {x[0] + y[0], x[1] + y[1]}; }
DEVICE void pin(Pair& pair) { pin(pair[0]); }

DEVICE Parts split(Pair rest) {
  Parts parts;
  EACH (i, PARTS) {
    parts.word[i] = pack(rest[0], rest[1]);
    rest = {rest[0] - low(parts.word[i]), rest[1] - high(parts.word[i])};
  }
  return parts;
}
DEVICE Pair join(const Parts& parts) {
  Pair sum = {low(parts.word[0]), high(parts.word[0])};
  EACH (i, PARTS - 1) sum = add_pairs(sum, {low(parts.word[i + 1]), high(parts.word[i + 1])});
  return sum;
}
#else
using Pair = u32;
DEVICE Pair pair_of(float first, float second) { return pack(first, second); }
DEVICE Pair pair_of_elements(T first, T second) { return first | u32(second) << 16; }
DEVICE T element_of(Pair pair, int e) { return T(pair >> 16 * e); }
DEVICE Pair add_pairs(Pair x, Pair y) { return add_packed(x, y); }
DEVICE Parts split(Pair pair) { return {pair}; }
DEVICE Pair join(const Parts& parts) { return parts.word[0]; }
#endif

// A base-2 logarithm. A chunk's running sums of these reach thousands, while what counts is their small
// differences. So if EXACT, the first term is a multiple of 1/256, which adds without rounding, and a second
// term holds the rest.
struct alignas(4 + 4 * EXACT) Exponent {
  float term[1 + EXACT];

  static DEVICE Exponent of(float x) {
    Exponent e = {EXACT ? rintf(x * 256) / 256 : x};
    if (EXACT) e.term[EXACT] = x - e.term[0];
    return e;
  }
  DEVICE Exponent operator+(Exponent other) const {
    EACH (i, 1 + EXACT) other.term[i] += term[i];
    return other;
  }
  DEVICE Exponent operator-() const {
    Exponent negated;
    EACH (i, 1 + EXACT) negated.term[i] = -term[i];
    return negated;
  }
  DEVICE float value() const { return EXACT ? term[0] + term[EXACT] : term[0]; }
};

DEVICE float power(Exponent e) { return fast_exp2(e.value()); }
DEVICE Exponent logarithm(float x) {
  if (!EXACT) return Exponent::of(fast_log2(x));
  if (x < 1e-30f) return Exponent::of(-200);
  const float whole = rintf(log2f(x));
  return Exponent::of(whole) + Exponent::of(log2f(x * exp2f(-whole)));
}
DEVICE Exponent shuffle(Exponent e, int lane) {
  EACH (i, 1 + EXACT) e.term[i] = shuffle(e.term[i], lane);
  return e;
}

DEVICE float gate_sigmoid(float x) {
  if (PARTS == 1) return fmaf(0.5f, fast_tanh(0.5f * x), 0.5f);
  return EXACT ? sigmoid(x) : fast_divide(1, 1 + fast_exp2(-1.44269504f * x));
}

DEVICE void sin_and_cos(float angle, float& sin, float& cos) {
  EXACT ? small_sincos(angle, sin, cos) : fast_sincos(angle, sin, cos);
}
