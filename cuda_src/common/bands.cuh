// The ways to cut rows into bands. Each has `find`, which gives a block the rows of its band from the band's number.
// A band never holds rows of two experts.
#pragma once
#include "common/matrix.cuh"

// Rows from `begin` to `live_end` are live unless masked. The rest, up to `end`, are padding.
template <class Index> struct Band {
  Index begin, live_end, end, expert;
};

// Bands of one height, one after another. Total, unless Absent, is an array that holds the number of live rows.
template <class Total> struct EvenBands : Total {
  i64 height;

  template <class Index> DEVICE Band<Index> find(Index number, Index rows) const {
    Index begin = number * Index(height), end = lesser(begin + Index(height), rows);
    if constexpr (same<Total, Absent>) return {begin, end, end, 0};
    else return {begin, lesser(end, Total::load(Row<Index>{}).template get<Index>()), end, 0};
  }
};

// Every `together` consecutive bands share one span of rows. They take turns down it, blockDim.y rows at a time, so
// that blocks which run at the same time read neighbouring memory.
struct InterleavedBands {
  i64 height;
  Divisor together;

  template <class Index> DEVICE Band<Index> find(Index number, Index rows) const {
    Index span = together.divide(number), count = Index(together.value), span_rows = count * Index(height);
    Index end = lesser((span + 1) * span_rows, rows);
    return {span * span_rows + (number - span * count) * Index(blockDim.y), end, end, 0};
  }
};

// An array of several axes, read by flat position.
template <class Shape, class Values> struct Flattened {
  Shape shape;
  Values values;

  template <class Index> DEVICE auto load(const Row<Index>& flat) const { return values.load(shape.split(flat.at[0])); }
};

// Tells whether a row is live from its slab's count. For bands that run through many short slabs.
template <class Counts> struct SlabMask {
  Divisor slab_rows;
  Counts counts;

  template <class Index> DEVICE bool is_live(Index row) const {
    Index slab = slab_rows.divide(row);
    return row - slab * Index(slab_rows.value) < counts.load(Row<Index>{slab}).template get<i64>();
  }
};

// Each expert has a slab: `slab_rows` rows, of which the first are live. Counts, unless Absent, says how many.
template <class Counts> struct SlabBands {
  i64 height, slab_rows;
  Divisor bands_per_slab;
  alignas(8) Counts counts;

  template <class Index> DEVICE Band<Index> find(Index number, Index) const {
    Index slab = bands_per_slab.divide(number), first = slab * Index(slab_rows);
    Index begin = first + (number - slab * Index(bands_per_slab.value)) * Index(height);
    Index end = lesser(begin + Index(height), first + Index(slab_rows));
    if constexpr (same<Counts, Absent>) return {begin, end, end, slab};
    i64 count = lesser(greater(counts.load(Row<Index>{slab}).template get<i64>(), 0ll), slab_rows);
    return {begin, lesser(end, first + Index(count)), end, slab};
  }
};

// Experts of any sizes, one after another, and then the padding as one more group. The rows are cut at every multiple
// of the height, and again at each expert's first row. So expert e starts at band offset(e) / height + e, and a block
// finds its expert by a binary search, without a table of bands.
template <class Offsets> struct GroupBands {
  i64 log2_height, experts, top_step;  // top_step: the largest power of two that is at most `experts`
  Offsets offsets;

  template <class Index> DEVICE Index offset(Index expert) const {
    return offsets.load(Row<Index>{expert}).template get<Index>();
  }

  template <class Index> DEVICE Index first_band(Index expert) const {
    return (offset(expert) >> log2_height) + expert;
  }

  template <class Index> DEVICE Band<Index> find(Index number, Index rows) const {
    Index expert = 0;
    for (Index step = Index(top_step); step; step >>= 1) {
      Index probe = lesser(expert + step, Index(experts));
      if (first_band(probe) <= number) expert = probe;
    }
    bool is_padding = expert == Index(experts);
    Index even_begin = (number - expert) << log2_height;
    Index begin = greater(even_begin, offset(expert));
    Index end = lesser(even_begin + (Index(1) << log2_height), is_padding ? rows : offset(expert + 1));
    return {begin, is_padding ? begin : end, end, expert};
  }
};
