// Plain types. NVRTC has no standard headers.
#pragma once

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// Values of DTYPE.
#define F32 0
#define F16 1
#define BF16 2

#ifdef __CUDACC__
#define MEMBER __device__ __forceinline__
#else
#define MEMBER
#endif

// An array that is loaded and stored in one instruction.
template <class Item, int COUNT>
struct alignas(sizeof(Item) * COUNT) Vector {
  Item item[COUNT];
  MEMBER Item& operator[](int i) { return item[i]; }
  MEMBER const Item& operator[](int i) const { return item[i]; }
};
template <int COUNT>
using Words = Vector<u32, COUNT>;
template <int COUNT>
using Floats = Vector<float, COUNT>;
