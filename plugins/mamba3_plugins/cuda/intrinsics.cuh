// Every instruction that plain C++ can't spell. The tests swap this one header for a host version, so no
// other file may hold inline PTX or name a CUDA built-in.
#pragma once
#include "cuda/types.cuh"

#define HAS_MMA (__CUDA_ARCH__ >= 800)
#define DEVICE __device__ __forceinline__
#define KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)

DEVICE int thread_index() {
  __builtin_assume(threadIdx.x < THREADS);
  return threadIdx.x;
}
DEVICE u32 block_index() { return blockIdx.x; }

extern __shared__ __align__(1024) unsigned char shared_bytes[];

template <class Layout>
DEVICE Layout& shared() {
  static_assert(sizeof(Layout) <= SHARED_BYTES, "the launch list grants too little shared memory");
  return *reinterpret_cast<Layout*>(shared_bytes);
}

DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE float shuffle(float x, int lane) { return __shfl_sync(~0u, x, lane); }
DEVICE float shuffle_xor(float x, int mask) { return __shfl_xor_sync(~0u, x, mask); }
DEVICE u32 ballot(bool x) { return __ballot_sync(~0u, x); }
DEVICE int lowest_bit(u32 x) { return __ffs(x) - 1; }
// (x & mask) ^ bits. The compiler would take two instructions where both are constants.
DEVICE u32 mask_and_flip(u32 x, u32 mask, u32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(x) : "r"(mask), "r"(bits));
  return x;
}
// Byte i of the result is the byte of (x, y) that hexadecimal digit i of `choice` names, from 0 to 7.
DEVICE u32 choose_bytes(u32 x, u32 y, u32 choice) { return __byte_perm(x, y, choice); }

// A launch marked `overlap` may start while the one before it runs. It must call await_previous_launch()
// before it writes anything, or relies on anything but weights.
DEVICE void allow_next_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
DEVICE void await_previous_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Sixteen aligned bytes that this launch touches once, and so should not crowd the cache.
DEVICE Words<4> load_once(const void* from) {
  Words<4> v;
  asm volatile("ld.global.L1::no_allocate.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
               : "l"(from));
  return v;
}

// Asks for the aligned part of a range to be brought into the L2 cache. It is only a hint, and needs sm_90.
DEVICE void prefetch(const void* from, i64 bytes) {
#if __CUDA_ARCH__ >= 900
  const i64 first = (i64(from) + 15) & ~15ll, size = (i64(from) + bytes - first) & ~15ll;
  if (size > 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(u32(size)));
#endif
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Sixteen bytes from global to shared memory, there once this thread has called await_copies().
DEVICE void copy_async(void* to, const void* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
#else
  *static_cast<Words<4>*>(to) = load_once(from);
#endif
}
DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

#if __CUDA_ARCH__ >= 800
// copy_async() of four or sixteen bytes. Unless it `copies`, it reads nothing and writes zeros.
template <class Item>
DEVICE void copy_async_or_zero(Item* to, const void* from, bool copies) {
  const u32 bytes = copies ? sizeof(Item) : 0;
  if constexpr (sizeof(Item) == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(bytes)
                 : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(bytes)
                 : "memory");
}

// A barrier in shared memory, at which some threads arrive and others wait. Each round takes `arrivals`.
using Gate = u64;
DEVICE void open_gate(Gate& gate, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&gate)), "r"(arrivals) : "memory");
}
DEVICE void arrive(Gate& gate) {
  asm volatile("{.reg .b64 s; mbarrier.arrive.shared.b64 s, [%0];}" ::"r"(shared_address(&gate)) : "memory");
}
// Arrives when this thread's copies so far have ended, without waiting for that.
DEVICE void arrive_after_copies(Gate& gate) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&gate)) : "memory");
}
// Waits for the end of this round, counted from 0. It must be the present round or the one before.
DEVICE void await_gate(Gate& gate, int round) {
#if __CUDA_ARCH__ >= 900
#define POLL "mbarrier.try_wait"
#else
#define POLL "mbarrier.test_wait"
#endif
  asm volatile("{.reg .pred p; again: " POLL
               ".parity.shared.b64 p, [%0], %1; @!p bra again;}" ::"r"(shared_address(&gate)),
               "r"(round & 1)
               : "memory");
#undef POLL
}
#endif

// For integers only, whose sum does not depend on the order.
DEVICE void atomic_add(i64& to, i64 x) { atomicAdd(reinterpret_cast<u64*>(&to), u64(x)); }

DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 as_bits(float x) { return __float_as_uint(x); }
DEVICE float inverse_sqrt(float x) { return rsqrtf(x); }
// Within two units in the last place, and with no slow path to branch to.
DEVICE float fast_divide(float x, float y) { return __fdividef(x, y); }
// For |x| of about pi or less. Unlike sincosf, it has no slow path that needs a stack.
DEVICE void small_sincos(float x, float& sin, float& cos) { sincospif(x * 0.318309886f, &sin, &cos); }

// Approximations, good to about the precision of a 16-bit float or better.
DEVICE void fast_sincos(float x, float& sin, float& cos) { __sincosf(x, &sin, &cos); }
DEVICE float fast_log2(float x) { return __log2f(x); }
DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float f16_to_float(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
DEVICE u16 float_to_f16(float x) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
DEVICE u16 float_to_bf16(float x) {
#if __CUDA_ARCH__ >= 800
  u16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  return x != x ? 0x7fff : (as_bits(x) + 0x7fff + (as_bits(x) >> 16 & 1)) >> 16;
#endif
}

#if __CUDA_ARCH__ >= 800
// The 16-bit type of matrix operands. Those of float32 kernels are bf16.
#if DTYPE == F16
#define HALF "f16"
#else
#define HALF "bf16"
#endif

// Two 16-bit elements in a word, the first in the low half.
DEVICE u32 pack(float low, float high) {
  u32 word;
  asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
DEVICE u32 multiply_add_packed(u32 x, u32 y, u32 z) {
  asm("fma.rn." HALF "x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  return x;
}
DEVICE u32 add_packed(u32 x, u32 y) {
  return multiply_add_packed(x, DTYPE == F16 ? 0x3c003c00 : 0x3f803f80, y);
}
DEVICE u32 multiply_packed(u32 x, u32 y) { return multiply_add_packed(x, y, 0x80008000); }

DEVICE u32 shared_offset(const void* fixed) { return shared_address(fixed) - shared_address(shared_bytes); }

// `bytes` past a place that is known when compiling. The first sum is hidden from the optimiser, so that all
// places share one register, and each becomes an immediate.
DEVICE u32 shared_address(const void* fixed, u32 bytes) {
  asm("add.u32 %0, %0, %1;" : "+r"(bytes) : "r"(shared_address(shared_bytes)));
  return bytes + shared_offset(fixed);
}

// Four 8 x 8 matrices; lane l names row l % 8 of matrix l / 8, `bytes` past `fixed`.
template <bool TRANSPOSE>
DEVICE void load_matrices(u32 (&m)[4], const void* fixed, u32 bytes) {
  if (TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(fixed, bytes))
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(fixed, bytes))
                 : "memory");
}

// d (16 x 8) += a (16 x 16) b (16 x 8), across one warp.
DEVICE void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Keeps the compiler from moving a use of the register across a fence, a wait or a load.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
DEVICE void pin(u32& x) { asm volatile("" : "+r"(x)::"memory"); }

#if WGMMA
// The reverse of load_matrices<false>.
DEVICE void store_matrices(const u32 (&m)[4], void* fixed, u32 bytes) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0,%1,%2,%3};" ::"r"(m[0]), "r"(m[1]),
               "r"(m[2]), "r"(m[3]), "r"(shared_address(fixed, bytes))
               : "memory");
}

// d (64 x 8 TILES) = a (64 x 16) b (16 x 8 TILES), plus d if `add`, across four warps and asynchronously. b
// points into swizzled rows of ROW_BYTES, which run along b's columns if TRANSPOSE and along its depth
// otherwise.
template <bool TRANSPOSE, int ROW_BYTES, int TILES>
DEVICE void wgmma(float (&d)[TILES][4], const u32 (&a)[4], const void* b, bool add) {
  // Both strides are eight rows. As in shared_address(), b's own part is an immediate.
  constexpr u32 STRIDE = ROW_BYTES / 2, SWIZZLE = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3;
  u32 start = (shared_address(shared_bytes) >> 4 & 0x3fff) | STRIDE << 16;
  u64 descriptor;
  asm("mov.b32 %0, %0;" : "+r"(start));
  asm("mov.b64 %0, {%1, %2};"
      : "=l"(descriptor)
      : "r"(start + shared_offset(b) / 16), "n"(SWIZZLE << 30 | STRIDE));
#define QUAD(use, i) use(d[i][0]), use(d[i][1]), use(d[i][2]), use(d[i][3])
#define D16(use) QUAD(use, 0), QUAD(use, 1)
#define D32(use) D16(use), QUAD(use, 2), QUAD(use, 3)
#define D64(use) D32(use), QUAD(use, 4), QUAD(use, 5), QUAD(use, 6), QUAD(use, 7)
#define D128(use)                                                                                   \
  D64(use), QUAD(use, 8), QUAD(use, 9), QUAD(use, 10), QUAD(use, 11), QUAD(use, 12), QUAD(use, 13), \
      QUAD(use, 14), QUAD(use, 15)
#define ISSUE(n, text, use)                                                                       \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." HALF "." HALF text               \
               : D##n(use)                                                                        \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "n"(int(TRANSPOSE)) \
               : "memory")
// Without `add`, d is only written, so that it holds no registers before this.
#define PRODUCT(n, operands, transpose)                     \
  if constexpr (8 * TILES == n) {                           \
    if (add)                                                \
      ISSUE(n, operands ", 1, 1, 1, " transpose ";", "+f"); \
    else                                                    \
      ISSUE(n, operands ", 0, 1, 1, " transpose ";", "=f"); \
  }
  PRODUCT(16, "{%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9,%10,%11}, %12", "%13")
  PRODUCT(32, "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20", "%21")
  PRODUCT(64,
          "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
          "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36",
          "%37")
  PRODUCT(128,
          "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,"
          "%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,"
          "%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, "
          "{%64,%65,%66,%67}, %68",
          "%69")
#undef PRODUCT
}
// Four warps give up registers, or wait for more, until each thread has COUNT.
template <int COUNT>
DEVICE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING = 0>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Makes stores to shared memory visible to wgmma. It goes before the writers' barrier, or after it.
DEVICE void wgmma_publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
#endif
#endif
