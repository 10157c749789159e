// Storage types, and their conversions to and from the type that arithmetic is done in.
#pragma once
#include "common/float4.cuh"
#include "common/float8.cuh"

struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
struct e8m0 {
  u8 bits;  // a float's exponent field, except that 0 stands for 2^-127 and 255 for NaN
};

DEVICE float e8m0_to_float(u32 byte) { return bits_float(byte << 23 | u32(byte == 0 || byte == 255) << 22); }

#ifndef HAS_AMPERE_INSTRUCTIONS
DEVICE u32 round_to_bfloat(float value) {
  u32 bits = float_bits(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

DEVICE u32 pack_bfloats(float low, float high) { return round_to_bfloat(low) | round_to_bfloat(high) << 16; }
#endif

// A double on its way to a 16-bit or 8-bit type. It is rounded to odd here, so that rounding twice does no harm.
DEVICE float before_narrowing(double value) {
  float nearest = float(value);
  if (double(nearest) == value || value != value) return nearest;
  return bits_float((float_bits(nearest) - (fabs(double(nearest)) > fabs(value))) | 1);
}

DEVICE float before_narrowing(float value) { return value; }

// Element i of `bits`, which holds values of type T.
template <class T, class Math, int Bytes> DEVICE Math decode(const Bits<Bytes>& bits, int i) {
  const u32* word = bits.word;
  if constexpr (same<T, bf16>) return bits_float(i % 2 ? word[i / 2] & 0xffff0000 : word[i / 2] << 16);
  else if constexpr (same<T, f16>) return half_to_float(u16(word[i / 2] >> i % 2 * 16));
  else if constexpr (same<T, e4m3>) return e4m3_to_float(u16(word[i / 4] >> i / 2 % 2 * 16), i % 2);
  else if constexpr (same<T, e5m2>) return half_to_float(u16(word[i / 4] >> i % 4 * 8 << 8));
  else if constexpr (same<T, e8m0>) return e8m0_to_float(word[i / 4] >> i % 4 * 8 & 0xff);
  else if constexpr (same<T, float>) return bits_float(word[i]);
  else if constexpr (same<T, double>) return Math(bits_double(u64(word[2 * i + 1]) << 32 | word[2 * i]));
  else if constexpr (sizeof(T) == 8) return Math(T(u64(word[2 * i + 1]) << 32 | word[2 * i]));
  else return Math(T(word[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8));
}

// N values as type T, each rounded once.
template <class T, int N, class Math> DEVICE Bits<N * sizeof(T)> encode(const Math* values) {
  Bits<N * sizeof(T)> bits;
  UNROLL for (int i = 0; i < N; ++i) {
    if constexpr (same<T, double>) {
      u64 both = double_bits(values[i]);
      bits.word[2 * i] = u32(both);
      bits.word[2 * i + 1] = u32(both >> 32);
    } else if constexpr (same<T, float>) {
      bits.word[i] = float_bits(float(values[i]));
    } else if constexpr (same<T, f16> || same<T, bf16> || is_float8<T>) {
      if (i % 2) continue;
      float low = before_narrowing(values[i]), high = N > 1 ? before_narrowing(values[i + (N > 1)]) : 0.0f;
      if constexpr (is_float8<T>) {
        u32 pair = same<T, e4m3> ? pack_e4m3(low, high) : pack_e5m2(low, high);
        bits.word[i / 4] = i % 4 ? bits.word[i / 4] | pair << 16 : pair;
      } else {
        bits.word[i / 2] = same<T, f16> ? pack_halves(low, high) : pack_bfloats(low, high);
      }
    } else if constexpr (same<T, e2m1>) {
      u32 pair = round_to_e2m1(values[i].low) + 16 * round_to_e2m1(values[i].high);
      bits.word[i / 4] = i % 4 ? bits.word[i / 4] + (pair << i % 4 * 8) : pair;
    } else if constexpr (same<T, e8m0>) {
      static_assert(N == 1, "scales are stored one at a time");
      bits.word[0] = float_bits(values[0]) >> 23;
    } else {
      static_assert(N == 1, "integers are stored one at a time");
      bits.word[0] = u32(values[0]);
      if constexpr (sizeof(T) == 8) bits.word[1] = u32(u64(values[0]) >> 32);
    }
  }
  return bits;
}

template <class T, class Math = T> DEVICE Math load_value(const char* from) {
  return decode<T, Math>(load_bits<sizeof(T)>(from), 0);
}

template <class T, class Math> DEVICE void store_value(char* to, Math value) { store_bits(to, encode<T, 1>(&value)); }
