// The scales of FP8 and FP4 data: how one follows from an amax, the largest magnitude under it, and the layouts that
// they are kept in. Here a block is the adjacent columns of a row that share a scale.
#pragma once
#include "common/matrix.cuh"

// |value| as bits. As integers these have the order of the magnitudes, with NaN last, so an integer maximum serves.
DEVICE u32 size_bits(float value) { return float_bits(value) & 0x7fffffff; }

enum : u32 { infinity_bits = 0x7f800000 };

struct Larger {
  DEVICE u32 operator()(u32 a, u32 b) const { return greater(a, b); }
};

struct Scale {
  float value, inverse;
};

// How a scale is rounded: not at all, up or down to a power of two, or to an e4m3, as in NVFP4.
enum class Rounding { none, up, down, e4m3 };

// The scale for codes of type Code. If the amax is not finite, neither is the scale, nor anything that it dequantises.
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

// Clamps the bits of a finite magnitude to [2^Least, 2^Most]. Infinity and NaN stay.
template <int Least, int Most> DEVICE u32 size_within(u32 size) {
  return size < infinity_bits ? lesser(greater(size, u32(127 + Least) << 23), u32(127 + Most) << 23) : size;
}

// A caller's scale, clamped to where neither it nor its reciprocal is flushed to 0.
DEVICE float invertible(float scale) {
  return bits_float((float_bits(scale) & 0x80000000) | size_within<-126, 126>(size_bits(scale)));
}

// NVFP4's scale of the tensor, clamped so that 1 / (this scale * any block's scale) is a normal number.
DEVICE float nvfp4_tensor_scale(float scale) { return bits_float(size_within<-120, 117>(size_bits(scale))); }

// A block's scale in NVFP4. It takes true divisions, in the order of NVIDIA's recipe, to give other quantisers' bytes.
DEVICE Scale nvfp4_scale(u32 amax, float tensor_scale) {
  float wanted = bits_float(amax) / e2m1::largest / tensor_scale;
  if (amax >= infinity_bits || wanted != wanted) return {bits_float(0x7fffffff), 0};
  float value = e4m3_to_float(pack_e4m3(greater(wanted, 1.0f / 64), 0), 0);
  return {value, 1 / tensor_scale / value};
}

// The layouts. Each takes a row both as `where`, its index on each outer axis, and as its flat number. `pad` zeroes the
// filler that a layout has beside its scales.
//
// This one has a scale for each block of each row, with any strides.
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

  // The tiles are filled up with zeros, and each scale's thread writes a share of them: the same block in every rows-th
  // row past the last, and after a row's last block the rest of those rows.
  DEVICE void pad(i64 row, i64 block) const {
    if (block + 1 < blocks && row >= (-rows & 127)) return;
    i64 end = block + 1 == blocks ? (blocks + 3) & ~3ll : block + 1;
    KEEP_ROLLED for (i64 i = row; i < ((rows + 127) & ~127ll); i += rows)
        KEEP_ROLLED for (i64 j = block + (i == row); j < end; ++j) bytes.store(at(i, j), 0.0f);
  }
};
