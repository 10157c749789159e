// Hands a thread's results to the stores that quantise them. A result has one or two parts: y, or the dx of a unary op,
// is one, and the gradients of the gates and of the ups are two. A thread has the same 8 adjacent columns of each.
//
// Each part goes to a store of its own. With p.run, dx is packed: both go to one store, in alternating runs.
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

// The column in the store for a column of a part. A column past the part's end lands past the store's end.
template <int Part, class P, class Index> DEVICE Index stored_column(const P& p, Index column) {
  if constexpr (P::has_run) return column + (p.run.divide(column) + (Part == P::gate_first)) * Index(p.run.value);
  else return column;
}

// A thread's columns of one row of each part. Make it before the arithmetic, as it calls the stores' `fetch`.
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
