// The 8-bit floats, with conversions in software for cards before sm_89.
#pragma once
#include "common/hardware.cuh"

// Both have 1.75 * 2^top_exponent as their largest finite value.
template <int MantissaBits, int Bias, int TopExponent> struct Float8 {
  static constexpr int mantissa_bits = MantissaBits, bias = Bias, top_exponent = TopExponent;
  static constexpr float largest = 1.75f * (1 << TopExponent);
  u8 bits;
};

using e4m3 = Float8<3, 7, 8>;
using e5m2 = Float8<2, 15, 15>;

template <class T> inline constexpr bool is_float8 = same<T, e4m3> || same<T, e5m2>;

DEVICE float power_of_two(int exponent) { return bits_float(u32(exponent + 127) << 23); }

#ifndef HAS_FLOAT8_INSTRUCTIONS
template <class T> DEVICE u32 round_to_float8(float value) {
  if (value != value) return 0x7f;
  constexpr int dropped = 23 - T::mantissa_bits;
  float size = lesser(fabsf(value), T::largest);
  u32 bits = float_bits(size), code;
  if (size < power_of_two(1 - T::bias))  // adding a number whose ulp is the subnormal step does the rounding
    code = float_bits(size + power_of_two(1 - T::bias + dropped)) & 0xff;
  else
    code =
        ((bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped) - ((127 - T::bias) << T::mantissa_bits);
  return code | (float_bits(value) >> 24 & 0x80);
}

DEVICE u16 pack_e4m3(float low, float high) { return round_to_float8<e4m3>(low) | round_to_float8<e4m3>(high) << 8; }
DEVICE u16 pack_e5m2(float low, float high) { return round_to_float8<e5m2>(low) | round_to_float8<e5m2>(high) << 8; }

// Shifted into a float16's exponent and mantissa, a code reads as its value / 2^8, subnormal or not.
DEVICE float e4m3_to_float(u16 pair, int which) {
  u32 code = pair >> 8 * which & 0xff;
  return (code & 0x7f) == 0x7f ? bits_float(0x7fffffff) : 256 * half_to_float((code & 0x80) << 8 | (code & 0x7f) << 7);
}
#endif
