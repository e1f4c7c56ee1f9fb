// One vector of floats, and the functions of it that the kernels need.
//
// The compiler's flags choose AVX-512, AVX2, NEON or plain four-lane vectors. Only this file knows which.
// Every function keeps a NaN a NaN, so that a stream that fails is noticed.
#pragma once
#include <cstdint>
#include <cstring>
#include <utility>
#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace mamba3::cpu {

using i64 = std::int64_t;

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef std::int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef std::uint16_t Shorts __attribute__((vector_size(2 * LANES)));
enum class F16 : std::uint16_t {};
enum class BF16 : std::uint16_t {};

constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
constexpr i64 padded(i64 count) { return ceil_div(count, LANES) * LANES; }
constexpr i64 least(i64 a, i64 b) { return a < b ? a : b; }
constexpr i64 most(i64 a, i64 b) { return a < b ? b : a; }

INLINE Floats splat(float x) { return x - Floats{}; }

template <class Vector>
INLINE Vector unaligned(const void* from) {
  Vector v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

INLINE Ints lane_numbers() {
  static constexpr std::int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return unaligned<Ints>(numbers);
}

INLINE Ints first_lanes(i64 count) { return lane_numbers() < std::int32_t(least(count, LANES)); }

// Loads and stores need no alignment. With a count they touch no more elements, and other lanes load as zero.

INLINE Floats load(const float* from) { return unaligned<Floats>(from); }

INLINE Bits load_16_bits(const void* from) {
#if defined(__AVX512F__)
  return Bits(_mm512_cvtepu16_epi32(unaligned<__m256i>(from)));
#elif defined(__AVX2__)
  return Bits(_mm256_cvtepu16_epi32(unaligned<__m128i>(from)));
#elif defined(__aarch64__)
  return Bits(vmovl_u16(unaligned<uint16x4_t>(from)));
#else
  return __builtin_convertvector(unaligned<Shorts>(from), Bits);
#endif
}

INLINE Floats load(const BF16* from) { return Floats(load_16_bits(from) << 16); }

INLINE Floats load(const F16* from) {
#if defined(__AVX512F__)
  return Floats(_mm512_cvtph_ps(unaligned<__m256i>(from)));
#elif defined(__AVX2__)
  return Floats(_mm256_cvtph_ps(unaligned<__m128i>(from)));
#elif defined(__aarch64__)
  return Floats(vcvt_f32_f16(unaligned<float16x4_t>(from)));
#else
  const Bits bits = load_16_bits(from), size = bits & 0x7fff;
  const Bits normal = (size << 13) + (size >= 0x7c00 ? Bits{} + (224 << 23) : Bits{} + (112 << 23));
  const Bits subnormal = Bits(__builtin_convertvector(Ints(size), Floats) * 0x1p-24f);
  return Floats((size < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
#endif
}

template <class T>
INLINE Floats load(const T* from, i64 count) {
  if (count >= LANES) return load(from);
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return Floats(_mm512_maskz_loadu_ps((1u << count) - 1, from));
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return Floats(_mm256_maskload_ps(from, __m256i(first_lanes(count))));
#endif
  T some[LANES] = {};
  std::memcpy(some, from, count * sizeof(T));
  return load(some);
}

INLINE void store(float* to, Floats v) { std::memcpy(to, &v, sizeof v); }

INLINE void store(float* to, Floats v, i64 count) {
  if (count >= LANES) return store(to, v);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, __m512(v));
#else
  std::memcpy(to, &v, count * sizeof(float));
#endif
}

constexpr int FIRST_LEVEL = 3, SECOND_LEVEL = 2;

// Into that cache. The address need not be valid.
template <int CACHE = FIRST_LEVEL>
INLINE void prefetch(const void* base, i64 bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + bytes), 0, CACHE);
}

// Stops GCC from loading a value again for each multiply-add that uses it.
INLINE Floats in_register(Floats v) {
#if defined(__x86_64__)
  asm("" : "+v"(v));
#endif
  return v;
}

// Lane i of the result is lane FROM(i) of a and b laid end to end.
template <int (*FROM)(int), int... LANE>
INLINE Floats shuffle(Floats a, Floats b, std::integer_sequence<int, LANE...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, FROM(LANE)...);
#else
  return __builtin_shuffle(a, b, Ints{FROM(LANE)...});
#endif
}

template <int (*FROM)(int)>
INLINE Floats shuffle(Floats a, Floats b) {
  return shuffle<FROM>(a, b, std::make_integer_sequence<int, LANES>());
}

template <int D>
constexpr int partner(int i) {
  return i ^ D;
}
template <int D>
constexpr int even_runs(int i) {
  return i & D ? LANES + i - D : i;
}
template <int D>
constexpr int odd_runs(int i) {
  return i & D ? LANES + i : i + D;
}
template <int HALF>
constexpr int interleaved(int i) {
  return i % 2 * LANES + HALF * LANES / 2 + i / 2;
}
template <int ODD>
constexpr int every_other(int i) {
  return 2 * i + ODD;
}

// Lane i of the result is lane from[i] of v.
INLINE Floats permute(Floats v, Ints from) {
#if defined(__AVX512F__)
  return Floats(_mm512_permutexvar_ps(__m512i(from), __m512(v)));
#elif defined(__AVX2__)
  return Floats(_mm256_permutevar8x32_ps(__m256(v), __m256i(from)));
#else
  return Floats{v[from[0]], v[from[1]], v[from[2]], v[from[3]]};
#endif
}

// Of COUNT vectors laid end to end, in place: v[i] gets the numbers at i, i + COUNT, i + 2 COUNT and so on.
template <int COUNT>
INLINE void deinterleave(Floats* v) {
  UNROLL for (int round = 1; round < COUNT; round *= 2) {
    Floats next[COUNT];
    UNROLL for (int i = 0; i < COUNT / 2; ++i) {
      next[i] = shuffle<every_other<0>>(v[2 * i], v[2 * i + 1]);
      next[COUNT / 2 + i] = shuffle<every_other<1>>(v[2 * i], v[2 * i + 1]);
    }
    UNROLL for (int i = 0; i < COUNT; ++i) v[i] = next[i];
  }
}

template <int D = LANES / 2>
INLINE float sum(Floats v) {
  if constexpr (D == 0)
    return v[0];
  else
    return sum<D / 2>(v + shuffle<partner<D>>(v, v));
}

// Lane i of the result is the sum of v[i], for LANES vectors, which it overwrites.
template <int D = LANES / 2>
INLINE Floats sums(Floats* v) {
  if constexpr (D == 0) {
    return v[0];
  } else {
    UNROLL for (int i = 0; i < D; ++i) {
      v[i] = shuffle<even_runs<D>>(v[i], v[i + D]) + shuffle<odd_runs<D>>(v[i], v[i + D]);
    }
    return sums<D / 2>(v);
  }
}

// Of LANES vectors, in place.
template <int D = LANES / 2>
INLINE void transpose(Floats* v) {
  if constexpr (D > 0) {
    UNROLL for (int i = 0; i < LANES; ++i) {
      if (i & D) continue;
      const Floats a = v[i], b = v[i + D];
      v[i] = shuffle<even_runs<D>>(a, b), v[i + D] = shuffle<odd_runs<D>>(a, b);
    }
    transpose<D / 2>(v);
  }
}

constexpr float PI = 3.14159265358979f;
// Adding this rounds a number below 2^22 to a whole one, which then lies in the sum's low bits.
constexpr float ROUNDER = 0x1.8p23f;

INLINE Floats at_least(Floats x, float floor) { return x < floor ? splat(floor) : x; }
INLINE Floats magnitude(Floats x) { return Floats(Bits(x) & 0x7fffffff); }

// c0 + c1 x + c2 x^2 + ...
template <class... Rest>
INLINE Floats polynomial(Floats x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0)
    return splat(c0);
  else
    return polynomial(x, rest...) * x + c0;
}

// e^x = scale (1 + rest), where scale is a power of two, for x from -87 to 88.
struct Exponential {
  Floats scale, rest;
};

INLINE Exponential exponential(Floats x) {
  const Floats shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
  const Floats r = x - n * 0.693145752f - n * 1.42860677e-6f;  // ln 2 in two parts
  return {Floats((Bits(shifted) + 127) << 23),
          r * polynomial(r, 1.f, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040)};
}

INLINE Floats exp(Floats x) {
  const Exponential e = exponential(x);
  return x < -87.f ? Floats{} : x > 88.f ? splat(__builtin_inff()) : e.scale * e.rest + e.scale;
}

INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exp(-x)); }
INLINE Floats silu(Floats x) { return x / (1.f + exp(-x)); }

INLINE Floats tanh(Floats x) {
  const Exponential e = exponential(at_least(-2.f * magnitude(x), -87.f));
  const Floats less_one = e.scale * e.rest + (e.scale - 1.f), size = -less_one / (2.f + less_one);
  return x < 0.f ? -size : size;
}

// By ln(1 + u) = 2 atanh(u / (2 + u)).
INLINE Floats softplus(Floats x) {
  const Floats u = exp(-magnitude(x)), s = u / (2.f + u);
  return at_least(x, 0) +
         s * polynomial(s * s, 2.f, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9, 2.f / 11, 2.f / 13, 2.f / 15);
}

// To [-pi, pi]. Two pi is split in two floats, so that wrapping adds no bias of its own. An angle so large
// that float32 no longer resolves a turn becomes zero.
INLINE Floats wrap(Floats angle) {
  const Floats turns = angle * (0.5f / PI) + ROUNDER - ROUNDER;
  const Floats wrapped = angle - turns * 6.2831855f + turns * 1.7484555e-7f;
  return magnitude(wrapped) > 2 * PI ? Floats{} : wrapped;
}

struct Rotation {
  Floats sin, cos;
};

// Of a wrapped angle.
INLINE Rotation rotation(Floats angle) {
  const Floats shifted = angle * (2 / PI) + ROUNDER, quarters = shifted - ROUNDER;
  const Floats r = angle - quarters * 1.57079637f + quarters * 4.37113883e-8f, r2 = r * r;
  const Floats sin = r * polynomial(r2, 1.f, -1.f / 6, 1.f / 120, -1.f / 5040, 1.f / 362880);
  const Floats cos = polynomial(r2, 1.f, -1.f / 2, 1.f / 24, -1.f / 720, 1.f / 40320, -1.f / 3628800);
  const Bits quarter = Bits(shifted);
  const Ints odd = (quarter & 1) != 0;
  return {Floats(Bits(odd ? cos : sin) ^ (quarter & 2) << 30),
          Floats(Bits(odd ? sin : cos) ^ ((quarter + 1) & 2) << 30)};
}

// What an RMS norm multiplies these values by.
INLINE float norm_scale(const float* x, i64 count, float epsilon) {
  Floats squares = {};
  for (i64 i = 0; i < count; i += LANES) {
    const Floats v = load(x + i, count - i);
    squares += v * v;
  }
  return 1 / __builtin_sqrtf(sum(squares) / float(count) + epsilon);
}

// While it lives, this thread takes subnormal numbers for zero. A decaying state is full of them, and x86
// processors can be a hundred times slower on them. It also keeps the caller's own mode out of the result.
struct FlushSubnormals {
#if defined(__x86_64__)
  const unsigned before = __builtin_ia32_stmxcsr();
  FlushSubnormals() { __builtin_ia32_ldmxcsr(before | 0x8040); }
  ~FlushSubnormals() { __builtin_ia32_ldmxcsr(before); }
#elif defined(__aarch64__)
  std::uint64_t before;
  FlushSubnormals() {
    asm volatile("mrs %0, fpcr" : "=r"(before));
    asm volatile("msr fpcr, %0" ::"r"(before | 1 << 24) : "memory");
  }
  ~FlushSubnormals() { asm volatile("msr fpcr, %0" ::"r"(before) : "memory"); }
#endif
};

}  // namespace mamba3::cpu
