// Adds up the partial sums that another kernel's blocks left in the workspace, in a fixed order, so that every call
// gives the same bits. A few threads share each element of a result: each adds up some terms, and then they combine
// their totals in shared memory.
#pragma once
#include "common/bands.cuh"
#include "common/reduce.cuh"

// A segment is a range of the partial sums' rows that gives one row of the result, such as an expert's. Here all
// segments have the same number of rows, or terms.
struct EvenTerms {
  i64 count;

  template <class Index> DEVICE Index first_band(Index segment) const { return segment * Index(count); }
};

// Segments of a GroupBands whose bands have each left a term for every tile.
template <class Bands> struct TileTerms {
  Bands bands;
  i64 tiles;

  template <class Index> DEVICE Index first_band(Index segment) const {
    return bands.first_band(segment) * Index(tiles);
  }
};

// One result. Its element segment * columns + column is the sum of partials[term, column] over the segment's terms.
// 2^log2_depth threads share an element. Terms is EvenTerms, TileTerms or a GroupBands. Filter, unless Absent, has a
// flag for each element, and an element whose flag is 0 is not written.
template <class Math, class Partials, class Terms, class Shape, class Result, class Filter> struct Sum {
  Partials partials;
  Divisor columns;
  i64 elements, log2_depth, first_block, end_block;
  Terms terms;
  Shape shape;
  Result result;
  alignas(8) Filter filter;

  template <class Index> DEVICE bool wanted(Index element) const {
    if constexpr (same<Filter, Absent>) return true;
    else return filter.load(Row<Index>{element}).template get<bool>();
  }

  template <class Index> DEVICE void run() const {
    if (blockIdx.x < first_block || blockIdx.x >= end_block) return;
    int depth = 1 << log2_depth, across = blockDim.x >> log2_depth;
    int position = threadIdx.x & (across - 1), down = threadIdx.x / across;
    Index element = Index(blockIdx.x - first_block) * across + position;
    Math total[1] = {};
    bool is_wanted = element < elements && wanted(element);
    if (is_wanted) {
      Index segment = columns.divide(element), column = element - segment * Index(columns.value);
      Index end = terms.first_band(segment + 1);
      constexpr int in_flight = 8;  // loads
      for (Index term = terms.first_band(segment) + down; term < end; term += in_flight * depth) {
        Math values[in_flight] = {};
        UNROLL for (int i = 0; i < in_flight; ++i)
          if (term + i * depth < end)
            values[i] = partials.load(Row<Index, 2>{term + i * depth, column}).template get<Math>();
        UNROLL for (int i = 0; i < in_flight; ++i) total[0] += values[i];
      }
    }
    sum_down(total, position, across, down, depth);
    if (down == 0 && is_wanted) result.store(shape.split(element), total[0]);
  }
};

// Several results share one launch, each with its own range of blocks.
template <class First, class Rest> struct Sums {
  First first;
  Rest rest;

  template <class Index> DEVICE void run() const {
    first.template run<Index>();
    rest.template run<Index>();
  }
};

template <class P> DEVICE void sum_partials(const P& p) { p.sums.template run<typename P::Index>(); }
