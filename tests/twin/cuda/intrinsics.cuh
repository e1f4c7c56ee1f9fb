// The host twin of the kernels' intrinsics.cuh. A block's threads are fibers (see fibers.cpp), and a
// warp-wide instruction is an exchange between them.
#pragma once
#include <math.h>
#include <string.h>

#include "fibers.h"
#include "cuda/types.cuh"

#ifndef HAS_MMA  // a test may set it to 0, for the code of sm_75
#define HAS_MMA 1
#endif
#define DEVICE inline
#define KERNEL(threads, blocks) static void

DEVICE int thread_index() { return twin_thread; }
DEVICE u32 block_index() { return twin_block; }

template <class Layout>
DEVICE Layout& shared() {
  static_assert(sizeof(Layout) <= SHARED_BYTES, "the launch list grants too little shared memory");
  return *reinterpret_cast<Layout*>(twin_shared);
}

DEVICE void sync_block() { twin_sync_block(); }
DEVICE void sync_warp() { twin_sync_warp(); }
DEVICE void allow_next_launch() {}
DEVICE void await_previous_launch() {}

template <class To, class From>
DEVICE To same_bits(const From& from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Every lane offers a value, and can then read any lane's until its next exchange.
template <class Value>
struct Exchange {
  const TwinSlot* slots;
  explicit Exchange(const Value& value) : slots(twin_exchange(&value, sizeof value)) {}
  Value operator[](int lane) const { return same_bits<Value>(slots[lane & 31]); }
};

DEVICE float shuffle(float x, int lane) { return Exchange(x)[lane]; }
DEVICE float shuffle_xor(float x, int mask) { return shuffle(x, twin_thread ^ mask); }
DEVICE u32 ballot(bool x) {
  const Exchange lanes(x);
  u32 bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= u32(lanes[lane]) << lane;
  return bits;
}
DEVICE int lowest_bit(u32 x) { return __builtin_ffs(x) - 1; }
DEVICE u32 mask_and_flip(u32 x, u32 mask, u32 bits) { return (x & mask) ^ bits; }
DEVICE u32 choose_bytes(u32 x, u32 y, u32 choice) {
  u32 word = 0;
  for (int i = 0; i < 4; ++i) word |= u32((u64(y) << 32 | x) >> 8 * (choice >> 4 * i & 7) & 255) << 8 * i;
  return word;
}
DEVICE Words<4> load_once(const void* from) { return *static_cast<const Words<4>*>(from); }
DEVICE void prefetch(const void*, i64) {}
DEVICE void copy_async(void* to, const void* from) { *static_cast<Words<4>*>(to) = load_once(from); }
DEVICE void await_copies() {}
template <class Item>
DEVICE void copy_async_or_zero(Item* to, const void* from, bool copies) {
  *to = copies ? *static_cast<const Item*>(from) : Item{};
}

struct alignas(8) Gate {
  u16 arrivals, arrived, round;
};
DEVICE void open_gate(Gate& gate, int arrivals) { gate = {u16(arrivals), 0, 0}; }
DEVICE void arrive(Gate& gate) {
  if (++gate.arrived == gate.arrivals) gate.arrived = 0, ++gate.round, ++twin_rounds;
}
DEVICE void arrive_after_copies(Gate& gate) { arrive(gate); }
DEVICE void await_gate(Gate& gate, int round) {
  while (gate.round % 2 == round % 2) twin_wait_at_gate();
}

DEVICE void atomic_add(i64& to, i64 x) { to += x; }

DEVICE float as_float(u32 bits) { return same_bits<float>(bits); }
DEVICE u32 as_bits(float x) { return same_bits<u32>(x); }
DEVICE float inverse_sqrt(float x) { return 1.0f / sqrtf(x); }
DEVICE void small_sincos(float x, float& sin, float& cos) { sin = sinf(x), cos = cosf(x); }
DEVICE void fast_sincos(float x, float& sin, float& cos) { sin = sinf(x), cos = cosf(x); }
DEVICE float fast_log2(float x) { return log2f(x); }
DEVICE float fast_divide(float x, float y) { return x / y; }
DEVICE float fast_exp2(float x) { return exp2f(x); }
DEVICE float fast_tanh(float x) { return tanhf(x); }
DEVICE float f16_to_float(u16 bits) { return same_bits<_Float16>(bits); }
DEVICE u16 float_to_f16(float x) { return same_bits<u16>(_Float16(x)); }
DEVICE u16 float_to_bf16(float x) {
  const u32 upper = as_bits(x) >> 16, lower = as_bits(x) & 0xffff;
  return x != x ? 0x7fff : upper + (lower + upper % 2 > 0x8000);
}

DEVICE float half_of(u32 word, int half) {
  return DTYPE == F16 ? f16_to_float(word >> 16 * half) : as_float(word >> 16 * half << 16);
}
DEVICE u32 pack(float low, float high) {
  const auto round = DTYPE == F16 ? float_to_f16 : float_to_bf16;
  return round(low) | u32(round(high)) << 16;
}
DEVICE u32 multiply_add_packed(u32 x, u32 y, u32 z) {
  const auto half = [&](int i) { return __builtin_fmaf(half_of(x, i), half_of(y, i), half_of(z, i)); };
  return pack(half(0), half(1));
}
DEVICE u32 add_packed(u32 x, u32 y) {
  return pack(half_of(x, 0) + half_of(y, 0), half_of(x, 1) + half_of(y, 1));
}
DEVICE u32 multiply_packed(u32 x, u32 y) {
  return pack(half_of(x, 0) * half_of(y, 0), half_of(x, 1) * half_of(y, 1));
}

template <bool TRANSPOSE>
DEVICE void load_matrices(u32 (&m)[4], const void* fixed, u32 bytes) {
  const void* row = static_cast<const char*>(fixed) + bytes;
  const Exchange rows(*static_cast<const Vector<u16, 8>*>(row));
  const int group = twin_thread % 32 / 4, pair = twin_thread % 4 * 2;
  for (int i = 0; i < 4; ++i)
    m[i] = TRANSPOSE ? rows[8 * i + pair][group] | u32(rows[8 * i + pair + 1][group]) << 16
                     : rows[8 * i + group][pair] | u32(rows[8 * i + group][pair + 1]) << 16;
}

DEVICE void store_matrices(const u32 (&m)[4], void* fixed, u32 bytes) {
  void* row = static_cast<char*>(fixed) + bytes;
  const Exchange lanes(Words<4>{m[0], m[1], m[2], m[3]});
  for (int i = 0; i < 4; ++i)
    (*static_cast<Words<4>*>(row))[i] = lanes[twin_thread % 8 * 4 + i][twin_thread % 32 / 8];
}

// This lane's two rows of a 16 x 16 left operand, whose fragments the lanes offered as words 0 to 3.
template <class Offer>
DEVICE void left_rows(float (&rows)[2][16], const Exchange<Offer>& lanes) {
  for (int k = 0; k < 16; ++k)
    for (int i = 0; i < 2; ++i)
      rows[i][k] = half_of(lanes[twin_thread / 4 * 4 + k % 8 / 2][k / 8 * 2 + i], k % 2);
}

DEVICE void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  const Exchange lanes(Words<8>{a[0], a[1], a[2], a[3], b0, b1});
  float rows[2][16];
  left_rows(rows, lanes);
  for (int e = 0; e < 2; ++e)
    for (int k = 0; k < 16; ++k) {
      const float b = half_of(lanes[(twin_thread % 4 * 2 + e) * 4 + k % 8 / 2][4 + k / 8], k % 2);
      for (int i = 0; i < 2; ++i) d[2 * i + e] += rows[i][k] * b;
    }
}

template <bool TRANSPOSE, int ROW_BYTES, int TILES>
DEVICE void wgmma(float (&d)[TILES][4], const u32 (&a)[4], const void* b, bool add) {
  float rows[2][16];
  left_rows(rows, Exchange(Words<4>{a[0], a[1], a[2], a[3]}));
  for (int j = 0; j < TILES; ++j)
    for (int e = 0; e < 2; ++e) {
      const int n = 8 * j + twin_thread % 4 * 2 + e;
      if (!add) d[j][e] = d[j][2 + e] = 0;
      for (int k = 0; k < 16; ++k) {
        const u64 address = u64(b) + (TRANSPOSE ? ROW_BYTES * k + 2 * n : ROW_BYTES * n + 2 * k);
        const float value =
            half_of(*reinterpret_cast<const u16*>(address ^ (address >> 7) % (ROW_BYTES / 16) << 4), 0);
        for (int i = 0; i < 2; ++i) d[j][2 * i + e] += rows[i][k] * value;
      }
    }
}
template <int COUNT>
DEVICE void release_registers() {}
template <int COUNT>
DEVICE void claim_registers() {}
DEVICE void wgmma_fence() {}
DEVICE void wgmma_commit() {}
template <int PENDING = 0>
DEVICE void wgmma_wait() {}
DEVICE void wgmma_publish() {}
DEVICE void pin(float&) {}
DEVICE void pin(u32&) {}
