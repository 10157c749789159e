// The plain C++ twin of cuda_src/common/hardware.cuh.
#include "common/base.cuh"

#define __global__
#define LAUNCH_BOUNDS(...)
#undef UNROLL
#define UNROLL
#undef KEEP_ROLLED
#define KEEP_ROLLED

struct Dim { unsigned x, y; };
extern "C" {
extern Dim threadIdx, blockIdx, blockDim;
extern char* emulated_shared;
void emulated_access(const char* address, int bytes, bool writes);
void emulated_barrier();
u64 emulated_exchange(u64 bits, int lane_xor);
}

#define BUILTIN(name) \
  inline double name(double a) { return __builtin_##name(a); } \
  inline float name(float a) { return __builtin_##name##f(a); }
BUILTIN(fabs) BUILTIN(exp) BUILTIN(expm1) BUILTIN(log) BUILTIN(log1p) BUILTIN(sqrt)
BUILTIN(sin) BUILTIN(cos) BUILTIN(tanh) BUILTIN(erf) BUILTIN(erfc)
inline double pow(double a, double b) { return __builtin_pow(a, b); }
inline float pow(float a, float b) { return __builtin_powf(a, b); }
inline float rsqrtf(float a) { return 1 / sqrt(a); }
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fabsf(float a) { return __builtin_fabsf(a); }
inline double copysign(double a, double b) { return __builtin_copysign(a, b); }
inline float copysignf(float a, float b) { return __builtin_copysignf(a, b); }

inline void await_earlier_kernels() {}
inline void prefetch_to_l2(const char* from) { emulated_access(from, 1, false); }

template <int Bytes> Bits<Bytes> load_bits(const char* from) {
  Bits<Bytes> bits = {};
  emulated_access(from, Bytes, false);
  __builtin_memcpy(&bits, from, Bytes);
  return bits;
}

template <int Bytes> void store_bits(char* to, const Bits<Bytes>& bits) {
  emulated_access(to, Bytes, true);
  __builtin_memcpy(to, &bits, Bytes);
}

inline void raise_to(char* word, u32 value) { store_bits<4>(word, {greater(load_bits<4>(word).word[0], value)}); }

template <class T> T* shared_memory() { return reinterpret_cast<T*>(emulated_shared); }
inline void block_barrier() { emulated_barrier(); }

template <class T> T exchange_lanes(T value, int lane_xor) {
  u64 bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = emulated_exchange(bits, lane_xor);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

inline void warp_barrier() { exchange_lanes(0, 0); }

inline u32 lanes_with(i32 value) {
  u32 lanes = 0, lane = (threadIdx.y * blockDim.x + threadIdx.x) % 32;
  for (u32 other = 0; other < 32; ++other) lanes |= u32(exchange_lanes(value, lane ^ other) == value) << other;
  return lanes;
}

inline i32 count_bits(u32 bits) { return __builtin_popcount(bits); }
inline void add_to_shared(i32* word, i32 value) { *word += value; }

inline u32 multiply_high(u32 a, u32 b) { return u64(a) * b >> 32; }
inline u32 float_bits(float value) { return __builtin_bit_cast(u32, value); }
inline float bits_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u64 double_bits(double value) { return __builtin_bit_cast(u64, value); }
inline double bits_double(u64 bits) { return __builtin_bit_cast(double, bits); }

inline float half_to_float(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
inline u32 pack_halves(float low, float high) {
  return __builtin_bit_cast(u16, _Float16(low)) | u32(__builtin_bit_cast(u16, _Float16(high))) << 16;
}

inline float multiply_unflushed(float a, float b) { return a * b; }
inline float unflushed_size(float a) { return fabsf(a); }
inline float flushed(float a) { return fabsf(a) < 0x1p-126f ? copysignf(0, a) : a; }
inline float quick_exp2(float a) { return flushed(__builtin_exp2f(a)); }
inline float quick_reciprocal(float a) { return flushed(1 / flushed(a)); }
