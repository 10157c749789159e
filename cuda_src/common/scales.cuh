// FP8 scales: how one follows from an amax, and the layouts that they are kept in.
#pragma once
#include "common/matrix.cuh"

// Sizes are compared by their bits, where NaN is the largest and an integer atomic can take the maximum.
DEVICE u32 size_bits(float value) { return float_bits(value) & 0x7fffffff; }

struct Larger {
  DEVICE u32 operator()(u32 a, u32 b) const { return greater(a, b); }
};

struct Scale {
  float value, inverse;
};

// An amax that is not finite gives a scale that is not, so nothing under it dequantises to a finite number.
template <class Code, bool PowerOfTwo> DEVICE Scale scale_for(u32 amax, float floor) {
  amax = greater(amax, float_bits(floor));
  if constexpr (PowerOfTwo) {
    // The sum carries into the exponent exactly when the mantissa is above 1.75.
    int exponent = greater(int((amax + 0x1fffff) >> 23) - 127 - Code::top_exponent, -126);
    if (amax >= 0x7f800000) return {bits_float(0x7f800000), 0};
    return {power_of_two(exponent), power_of_two(-exponent)};
  } else {
    float value = bits_float(greater(size_bits(bits_float(amax) * (1 / Code::largest)), 1u << 23));
    return {value, quick_reciprocal(value)};
  }
}

// A caller's scale, moved to between 2^-126 and 2^126: past either end, it or its reciprocal would be flushed to 0.
template <class Source> struct GivenScale {
  Source source;

  template <class Loaded> struct Value {
    Loaded loaded;

    template <class Math> DEVICE Math get() const {
      u32 bits = float_bits(loaded.template get<float>()), size = bits & 0x7fffffff;
      if (size < 0x7f800000) size = lesser(greater(size, 1u << 23), 253u << 23);
      return bits_float((bits & 0x80000000) | size);
    }
  };

  template <class Where> DEVICE auto load(const Where& where) const {
    return Value<decltype(source.load(where))>{source.load(where)};
  }
};

// An e8m0 byte is a float's exponent field, except that 0 stands for 2^-127 and 255 for NaN.
DEVICE float e8m0_to_float(u32 byte) { return bits_float(byte << 23 | u32(byte == 0 || byte == 255) << 22); }

// One scale for each block of each row, with any strides. Exponents keeps MXFP8's biased exponent byte.
template <class Values, bool Exponents> struct RowScales {
  Values values;

  template <class Index> static DEVICE Lane<Index, 1, 1, 1, false> at(Index block) { return {block, block + 1}; }

  template <class Where, class Index> DEVICE void store(const Where& where, Index, Index block, float scale) const {
    if constexpr (Exponents) {
      u32 exponent = float_bits(scale) >> 23;
      values.store(at(block), where, &exponent);
    } else {
      values.store(at(block), where, &scale);
    }
  }

  template <class Where, class Index> DEVICE float load(const Where& where, Index, Index block) const {
    auto loaded = values.load(at(block), where);
    if constexpr (Exponents) return e8m0_to_float(loaded.template get<u32>());
    else return loaded.template get<float>();
  }

  template <class Index> DEVICE void pad(Index, Index, Index) const {}

};

// MXFP8 exponents in tiles of 128 rows by 4 blocks, as Blackwell's tensor cores read them.
template <class Bytes> struct SwizzledScales {
  Bytes bytes;
  i64 blocks;

  DEVICE Row<i64> at(i64 row, i64 block) const {
    i64 tile = (row >> 7) * ((blocks + 3) >> 2) + (block >> 2);
    return {512 * tile + 16 * (row & 31) + 4 * (row >> 5 & 3) + (block & 3)};
  }

  template <class Where> DEVICE void store(const Where&, i64 row, i64 block, float scale) const {
    bytes.store(at(row, block), float_bits(scale) >> 23);
  }

  template <class Where> DEVICE float load(const Where&, i64 row, i64 block) const {
    return e8m0_to_float(bytes.load(at(row, block)).template get<u32>());
  }

  // Zeroes this scale's share of what fills the tiles up: the rest of its row, and every rows-th row past the last.
  DEVICE void pad(i64 row, i64 block, i64 rows) const {
    if (block + 1 < blocks && row >= (-rows & 127)) return;
    i64 end = block + 1 == blocks ? (blocks + 3) & ~3ll : block + 1;
    _Pragma("unroll 1") for (i64 i = row; i < ((rows + 127) & ~127ll); i += rows)
      _Pragma("unroll 1") for (i64 j = block + (i == row); j < end; ++j) bytes.store(at(i, j), 0u);
  }
};
