// Names that every source uses. No CUDA or C++ library header is included anywhere.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define RARELY_CALLED inline __device__ __noinline__
#define UNROLL _Pragma("unroll")
#define KEEP_ROLLED _Pragma("unroll 1")

enum : int { warp_size = 32 };

template <class A, class B> inline constexpr bool same = false;
template <class A> inline constexpr bool same<A, A> = true;

template <class T> DEVICE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE T greater(T a, T b) { return a > b ? a : b; }

// The bytes that one load or store moves. If there are fewer than four, they are the low end of the word.
template <int Bytes> struct Bits {
  u32 word[(Bytes + 3) / 4];
};
