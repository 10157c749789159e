// The 4-bit float e2m1, whose magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6. It is converted in software on every card.
#pragma once
#include "common/hardware.cuh"

// A byte holds two values, with the even column in the low four bits.
struct e2m1 {
  static constexpr int top_exponent = 2;
  static constexpr float largest = 6;
  u8 bits;
};

struct FloatPair {
  float low, high;
};

// The code of a magnitude m is min(2 m, m + 2, m / 2 + 4, 7), rounded to an integer with ties to even. Adding 2^23 does
// that rounding, and leaves the integer in the float's low bits.
DEVICE u32 round_to_e2m1(float value) {
  constexpr float whole = 1 << 23;
  float size = unflushed_size(value);
  u32 small = float_bits(fmaf(size, 2, whole)), middle = float_bits(size + (whole + 2));
  u32 large = float_bits(fmaf(size, 0.5f, whole + 4));
  return (lesser(lesser(small, middle), lesser(large, float_bits(whole + 7))) & 7) | (float_bits(value) >> 28 & 8);
}

// Shifted into a float16's exponent and mantissa, a code reads as its value / 2^14, subnormal or not.
DEVICE float e2m1_to_float(u32 code) { return 16384 * half_to_float(u16((code & 8) << 12 | (code & 7) << 9)); }
