// The scales of FP8 and FP4 data: how one follows from an amax, and the layouts that they are kept in.
#pragma once
#include "common/matrix.cuh"

// Sizes are compared by their bits, where NaN is the largest and an integer atomic can take the maximum.
DEVICE u32 size_bits(float value) { return float_bits(value) & 0x7fffffff; }

enum : u32 { infinity_bits = 0x7f800000 };

struct Larger {
  DEVICE u32 operator()(u32 a, u32 b) const { return greater(a, b); }
};

struct Scale {
  float value, inverse;
};

// What a scale is rounded to: a power of two, either way, or NVFP4's e4m3.
enum class Rounding { none, up, down, e4m3 };

// An amax that is not finite gives a scale that is not, so nothing under it dequantises to a finite number.
template <class Code, Rounding rounding> DEVICE Scale scale_for(u32 amax, float floor) {
  amax = greater(amax, float_bits(floor));
  if constexpr (rounding == Rounding::none) {
    float value = bits_float(greater(size_bits(bits_float(amax) * (1 / Code::largest)), 1u << 23));
    return {value, quick_reciprocal(value)};
  } else {
    // The sum carries into the exponent exactly when the mantissa is above that of the largest code: 1.5 or 1.75.
    constexpr u32 carry = rounding == Rounding::down ? 0 : same<Code, e2m1> ? 0x3fffff : 0x1fffff;
    int exponent = greater(int((amax + carry) >> 23) - 127 - Code::top_exponent, same<Code, e2m1> ? -127 : -126);
    if (amax >= infinity_bits) return {bits_float(infinity_bits), 0};
    return {power_of_two(exponent), power_of_two(-exponent)};
  }
}

// A finite size, moved to between 2^Least and 2^Most.
template <int Least, int Most> DEVICE u32 size_within(u32 size) {
  return size < infinity_bits ? lesser(greater(size, u32(127 + Least) << 23), u32(127 + Most) << 23) : size;
}

// A caller's scale. Past either end of this range, it or its reciprocal would be flushed to 0.
DEVICE float invertible(float scale) {
  return bits_float((float_bits(scale) & 0x80000000) | size_within<-126, 126>(size_bits(scale)));
}

// NVFP4's scale of the tensor, within the range where the inverse of every block's whole scale is a normal number.
DEVICE float nvfp4_tensor_scale(float scale) { return bits_float(size_within<-120, 117>(size_bits(scale))); }

// These are true divisions, in the order of NVIDIA's recipe, so that the bytes are those of other quantisers.
DEVICE Scale nvfp4_scale(u32 amax, float tensor_scale) {
  float wanted = bits_float(amax) / e2m1::largest / tensor_scale;
  if (amax >= infinity_bits || wanted != wanted) return {bits_float(0x7fffffff), 0};
  float value = e4m3_to_float(pack_e4m3(greater(wanted, 1.0f / 64), 0), 0);
  return {value, 1 / tensor_scale / value};
}

// One scale for each block of each row, with any strides.
template <class Values> struct RowScales {
  Values values;

  template <class Index> static DEVICE Lane<Index, 1, 1, 1, false> at(Index block) { return {block, block + 1}; }

  template <class Where, class Index> DEVICE void store(const Where& where, Index, Index block, float scale) const {
    values.store(at(block), where, &scale);
  }

  template <class Where, class Index> DEVICE float load(const Where& where, Index, Index block) const {
    return values.load(at(block), where).template get<float>();
  }

  template <class Index> DEVICE void pad(Index, Index) const {}
};

// From a row to the row of its square's scale. The last outer axis counts the rows of one matrix.
template <class Index, int Rank> DEVICE Row<Index, Rank> square_of(Row<Index, Rank> row) {
  row.at[Rank - 1] >>= 7;
  return row;
}

// One scale for 128 x 128 values. The square's first row stores it.
template <class Values> struct SquareScales {
  RowScales<Values> squares;

  template <class Index, int Rank>
  DEVICE void store(const Row<Index, Rank>& where, Index row, Index block, float scale) const {
    if (where.at[Rank - 1] % 128 == 0) squares.store(square_of(where), row, block, scale);
  }

  template <class Where, class Index> DEVICE float load(const Where& where, Index row, Index block) const {
    return squares.load(square_of(where), row, block);
  }

  template <class Index> DEVICE void pad(Index, Index) const {}
};

// The exponents of four blocks of a row in each 32-bit word, with zeros after the last.
template <class Words> struct PackedScales {
  Words words;
  i64 blocks;

  template <class Where> DEVICE char* at(const Where& where, i64 block) const {
    return words.start(where, (block >> 2) * words.column_stride() + (block & 3));
  }

  template <class Where> DEVICE void store(const Where& where, i64, i64 block, float scale) const {
    char* to = at(where, block);
    store_value<e8m0>(to, scale);
    if (block + 1 < blocks) return;
    KEEP_ROLLED while (++block & 3) store_value<u8>(++to, 0);
  }

  template <class Where> DEVICE float load(const Where& where, i64, i64 block) const {
    return load_value<e8m0, float>(at(where, block));
  }

  DEVICE void pad(i64, i64) const {}
};

// Scales of one byte in tiles of 128 rows by 4 blocks, as Blackwell's tensor cores read them.
template <class Bytes> struct SwizzledScales {
  Bytes bytes;
  i64 rows, blocks;

  DEVICE Row<i64> at(i64 row, i64 block) const {
    i64 tile = (row >> 7) * ((blocks + 3) >> 2) + (block >> 2);
    return {512 * tile + 16 * (row & 31) + 4 * (row >> 5 & 3) + (block & 3)};
  }

  template <class Where> DEVICE void store(const Where&, i64 row, i64 block, float scale) const {
    bytes.store(at(row, block), scale);
  }

  template <class Where> DEVICE float load(const Where&, i64 row, i64 block) const {
    return bytes.load(at(row, block)).template get<float>();
  }

  // Zeroes this scale's share of what fills the tiles up: the rest of its row, and every rows-th row past the last.
  DEVICE void pad(i64 row, i64 block) const {
    if (block + 1 < blocks && row >= (-rows & 127)) return;
    i64 end = block + 1 == blocks ? (blocks + 3) & ~3ll : block + 1;
    KEEP_ROLLED for (i64 i = row; i < ((rows + 127) & ~127ll); i += rows)
        KEEP_ROLLED for (i64 j = block + (i == row); j < end; ++j) bytes.store(at(i, j), 0.0f);
  }
};
