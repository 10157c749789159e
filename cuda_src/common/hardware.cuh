// All inline PTX and CUDA intrinsics. The tests swap this file for a plain C++ twin to run the kernels on a CPU.
#pragma once
#include "common/base.cuh"

// The compiler ignores launch bounds that ask for more threads than a multiprocessor holds, so they are capped.
#if __CUDA_ARCH__ == 750
#define MOST_RESIDENT 1024
#elif __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
#define MOST_RESIDENT 2048
#else
#define MOST_RESIDENT 1536
#endif
// clang-format off
#define LAUNCH_BOUNDS(threads, blocks) \
  __launch_bounds__(threads, threads * blocks > MOST_RESIDENT ? MOST_RESIDENT / threads : blocks)
// clang-format on

// From sm_90 on a kernel is launched while the one before it ends, and must wait here before it touches memory.
DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void prefetch_to_l2(const char* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// Loads and stores are volatile so that they keep their order: a result may overwrite the input that it came from.
template <int Bytes> DEVICE Bits<Bytes> load_bits(const char* from) {
  Bits<Bytes> bits;
  u32* w = bits.word;
  if constexpr (Bytes == 16)
    asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "l"(from));
  else if constexpr (Bytes == 8) asm volatile("ld.global.v2.b32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(from));
  else if constexpr (Bytes == 4) asm volatile("ld.global.b32 %0, [%1];" : "=r"(w[0]) : "l"(from));
  else if constexpr (Bytes == 2) asm volatile("ld.global.u16 %0, [%1];" : "=r"(w[0]) : "l"(from));
  else asm volatile("ld.global.u8 %0, [%1];" : "=r"(w[0]) : "l"(from));
  return bits;
}

template <int Bytes> DEVICE void store_bits(char* to, const Bits<Bytes>& bits) {
  const u32* w = bits.word;
  if constexpr (Bytes == 16)
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
  else if constexpr (Bytes == 8) asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(w[0]), "r"(w[1]));
  else if constexpr (Bytes == 4) asm volatile("st.global.b32 [%0], %1;" ::"l"(to), "r"(w[0]));
  else if constexpr (Bytes == 2) asm volatile("st.global.u16 [%0], %1;" ::"l"(to), "r"(w[0]));
  else asm volatile("st.global.u8 [%0], %1;" ::"l"(to), "r"(w[0]));
}

// An atomic maximum, whose result does not depend on the order.
DEVICE void raise_to(char* word, u32 value) { asm volatile("red.global.max.u32 [%0], %1;" ::"l"(word), "r"(value)); }

// The block's dynamic shared memory, whose size the plan gives. No kernel has any other.
template <class T> DEVICE T* shared_memory() {
  extern __shared__ __align__(16) char shared_bytes[];
  return reinterpret_cast<T*>(shared_bytes);
}

DEVICE void block_barrier() { __syncthreads(); }

// The value of the thread whose number in the warp is this one's xor `lane_xor`. All 32 must call it.
template <class T> DEVICE T exchange_lanes(T value, int lane_xor) { return __shfl_xor_sync(~0u, value, lane_xor); }

DEVICE void warp_barrier() { __syncwarp(); }

// A bit for each thread of the warp that passes the same value. All 32 must call it.
DEVICE u32 lanes_with(i32 value) { return __match_any_sync(~0u, value); }
DEVICE i32 count_bits(u32 bits) { return __popc(bits); }

// An atomic sum of integers, whose result does not depend on the order.
DEVICE void add_to_shared(i32* word, i32 value) { atomicAdd(word, value); }

// address + steps * stride in one instruction. The compiler would widen both numbers first, and take five.
DEVICE char* stepped(char* address, i32 steps, i32 stride) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(address) : "r"(steps), "r"(stride));
  return address;
}

DEVICE u32 multiply_high(u32 a, u32 b) { return __umulhi(a, b); }
DEVICE u32 float_bits(float value) { return __float_as_uint(value); }
DEVICE float bits_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u64 double_bits(double value) { return __double_as_longlong(value); }
DEVICE double bits_double(u64 bits) { return __longlong_as_double(bits); }

DEVICE float half_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Both pack functions round to nearest even and put `low` in the low half.
DEVICE u32 pack_halves(float low, float high) {
  u32 bits;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
#else
  asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
      : "=r"(bits)
      : "f"(low), "f"(high));
#endif
  return bits;
}

#if __CUDA_ARCH__ >= 800
#define HAS_AMPERE_INSTRUCTIONS
DEVICE u32 pack_bfloats(float low, float high) {
  u32 bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

DEVICE float nan_min(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float nan_max(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

#if __CUDA_ARCH__ >= 890
#define HAS_FLOAT8_INSTRUCTIONS
DEVICE u16 pack_e4m3(float low, float high) {
  u16 bits;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  return bits;
}

DEVICE u16 pack_e5m2(float low, float high) {
  u16 bits;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  return bits;
}

DEVICE float e4m3_to_float(u16 pair, int which) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return half_to_float(u16(halves >> 16 * which));
}
#endif

// CuPy compiles with -ftz=true, so a plain product flushes subnormal factors and results to zero. This one does not.
DEVICE float multiply_unflushed(float a, float b) {
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// |a|. Under -ftz, fabsf flushes subnormal numbers. This does not, and it folds into the instruction that uses it.
DEVICE float unflushed_size(float a) {
  asm("abs.f32 %0, %0;" : "+f"(a));
  return a;
}

// One instruction each, good to 2 ulp. Subnormal numbers act as zero.
DEVICE float quick_exp2(float a) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}

DEVICE float quick_reciprocal(float a) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}
