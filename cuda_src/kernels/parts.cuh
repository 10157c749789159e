// A row of results has one or two parts: y or dx alone, or the gradients of the gates and of the ups.
//
// Each part goes to a store of its own, or, with P::run, both go to one, where runs of that many columns alternate.
// A thread has the same 8 adjacent columns of each part.
#pragma once
#include "common/store.cuh"
#include "common/tile.cuh"

enum : int { part_size = 8 };

template <int Part, class P> DEVICE const auto& row_store(const P& p) {
  if constexpr (Part && !P::has_run) return p.up_store;
  else return p.store;
}

template <int Part, class P> DEVICE const auto& column_store(const P& p) {
  if constexpr (Part && !P::has_run) return p.up_transposed;
  else return p.transposed;
}

// Where a column of a part lies in its store. One past the part's end is past the store's.
template <int Part, class P, class Index> DEVICE Index stored_column(const P& p, Index column) {
  if constexpr (P::has_run) return column + (p.run.divide(column) + (Part == P::gate_first)) * Index(p.run.value);
  else return column;
}

// A thread's share of one row. Making it fetches what the stores need, so it should come before the arithmetic.
template <class P> struct PartsOfRow {
  using Index = typename P::Index;
  using Columns = Lane<Index, part_size, 1, part_size, P::ragged_rows>;
  template <int Part> static DEVICE Columns lane_of(const P& p, const Tile<P>& tile) {
    return {stored_column<Part>(p, tile.thread * part_size), Index(p.stored_width)};
  }

  Index row;
  bool exists;
  Columns columns[2];
  decltype(row_store<0>(*static_cast<P*>(nullptr)).fetch(Columns(), Index(), true)) known;
  decltype(row_store<1>(*static_cast<P*>(nullptr)).fetch(Columns(), Index(), true)) up_known;

  DEVICE PartsOfRow(const P& p, const Tile<P>& tile, Index row) : row(row), exists(row < tile.band.end) {
    columns[0] = lane_of<0>(p, tile), columns[1] = lane_of<1>(p, tile);
    known = row_store<0>(p).fetch(columns[0], row, exists);
    up_known = row_store<1>(p).fetch(columns[1], row, exists);
  }

  template <class Math>
  DEVICE void put(const P& p, const Math (&values)[2][part_size], const u32 (&amax)[2], bool is_live) const {
    if (!exists) return;
    row_store<0>(p).put(columns[0], row, values[0], amax[0], known, is_live);
    row_store<1>(p).put(columns[1], row, values[1], amax[1], up_known, is_live);
  }

  // Every thread of the block must call it.
  template <class Math> DEVICE void store(const P& p, const Math (&values)[2][part_size], bool is_live) const {
    constexpr Scope scope = decltype(P::store)::scope;
    u32 amax[2] = {amax_of(columns[0], values[0]), amax_of(columns[1], values[1])};
    if constexpr (P::has_run && (scope == Scope::row || scope == Scope::tensor)) {
      amax[0] = amax[1] = shared_amax<P>(p.store, greater(amax[0], amax[1]));
    } else {
      amax[0] = shared_amax<P>(row_store<0>(p), amax[0]);
      amax[1] = shared_amax<P>(row_store<1>(p), amax[1]);
    }
    put(p, values, amax, is_live);
  }
};
