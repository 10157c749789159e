// A thread's place in a norm: a Tile, with two more ways to lay out the work.
//
// Groups. With a weight per group, the plan lays the groups side by side as one long row, each in tiles of its own.
// So a thread stays with one group's weights, and the group is the arrays' last outer axis.
//
// Slices. Where memory runs down the columns, a warp covers many rows, with few lanes in each. To hold whole rows even
// so, a block cuts them into slices of columns: threadIdx.y counts the P::slice_rows rows of one slice after another.
#pragma once
#include "common/reduce.cuh"
#include "common/tile.cuh"

template <class P> struct NormTile : Tile<P> {
  using Index = typename P::Index;
  Index group = 0, down = Index(threadIdx.y);  // down: the thread's row among those that its block takes at a time

  DEVICE explicit NormTile(const P& p) : Tile<P>(p) {
    if constexpr (P::has_groups) {
      group = p.tiles_per_group.divide(this->number);
      Index tiles_before = group * Index(p.tiles_per_group.value);
      this->number -= tiles_before;
      this->lane.first -= tiles_before * Index(blockDim.x) * this->size;
    }
    if constexpr (P::slice_rows) {
      down = Index(threadIdx.y % P::slice_rows);
      this->lane.first += Index(threadIdx.y / P::slice_rows * blockDim.x) * this->size;
      this->step = Index(p.step);
      if constexpr (P::loops)
        this->band.live_end = this->band.end = Index(p.rows);  // the blocks take turns down all rows
    }
  }

  // Calls use(row, fetch(row)) as for_each_row does, but holds just one row at a time.
  template <class Fetch, class Use> DEVICE void row_by_row(Fetch fetch, Use use) const {
    KEEP_ROLLED for (Index top = this->band.begin; top < this->band.end; top += this->step) {
      use(top + down, fetch(top + down));
      if constexpr (!P::loops) break;
    }
  }

  // Every thread of the row gets the sum. Slices need one T of shared memory for each threadIdx.y.
  template <class T> DEVICE T sum_along_row(T value) const {
    value = reduce_row<P>(value);
    if constexpr (P::slice_rows) {
      T* of_slice = shared_memory<T>();
      if (threadIdx.x == 0) of_slice[threadIdx.y] = value;
      block_barrier();
      value = T();
      for (u32 y = down + threadIdx.x * P::slice_rows; y < blockDim.y; y += P::row_lanes * P::slice_rows)
        value = value + of_slice[y];
      value = reduce_lanes<P::row_lanes>(value);
      if constexpr (P::loops) block_barrier();
    }
    return value;
  }

  // Adds up `sums` down the columns, and stores them in `partials`. That has a row for each band, or with slices one
  // for each warp's rows.
  template <class Partials, class T, int N> DEVICE void store_sums(const P& p, const Partials& partials, T (&sums)[N]) {
    if constexpr (!P::slice_rows) {
      store_column_sums(partials, this->lane, entry(p, this->band_number), sums);
    } else if constexpr (!same<Partials, Absent>) {
      constexpr int warp_rows = warp_size / P::row_lanes;
      UNROLL for (int distance = P::row_lanes; distance < warp_size; distance *= 2) {
        UNROLL for (T& sum : sums) sum += exchange_lanes(sum, distance);
      }
      Index warp = (this->band.begin + down) / warp_rows;
      if (down % warp_rows == 0) partials.store(this->lane, Row<Index>{entry(p, warp)}, sums);
    }
  }

  // The index of this thread's group of `row`, in an array of [rows, groups] or [bands, groups] that is flattened.
  DEVICE Index entry(const P& p, Index row) const {
    if constexpr (P::has_groups) return row * Index(p.groups) + group;
    else return row;
  }

  DEVICE auto where(const P& p, Index row) const {
    auto outer = p.outer.split(row);
    if constexpr (P::has_groups) {
      constexpr int rank = sizeof(outer) / sizeof(Index);
      Row<Index, rank + 1> with_group;
      UNROLL for (int axis = 0; axis < rank; ++axis) with_group.at[axis] = outer.at[axis];
      with_group.at[rank] = group;
      return with_group;
    } else {
      return outer;
    }
  }

  // Has the L2 cache fetch a later row of this thread's group, as Tile::prefetch_after does.
  DEVICE void prefetch(const P& p, Index row) const {
    if constexpr (P::has_ahead) {
      Index later = row + Index(p.ahead), end = P::loops && !P::interleaves ? this->band.live_end : Index(p.rows);
      if (later >= end) return;
      auto at = where(p, later);
      prefetch_one(p.x, at), prefetch_one(p.gate, at), prefetch_one(p.dy, at);
    }
  }

  template <class Array, class Where> DEVICE void prefetch_one(const Array& array, const Where& at) const {
    array.prefetch(this->lane, at);
  }

  // A prefetch is only sure to bring one 32-byte sector, so a thread with more than that asks twice.
  template <class T, int Rank, int Access, class Stride, class Where>
  DEVICE void prefetch_one(const Matrix<T, Rank, Access, false, Stride>& array, const Where& at) const {
    array.prefetch(this->lane, at);
    if constexpr (P::row_spans_warps && Tile<P>::size * sizeof(T) > 32) {
      Index halfway = this->lane.landmark() + this->size / 2;
      if (halfway < this->lane.width) prefetch_to_l2(array.start(at, i64(halfway) * sizeof(T)));
    }
  }

  // In a transposed array, a warp's rows lie in the same sectors. So each row's threads prefetch different columns.
  template <class T, int Rank, class Stride, class Where>
  DEVICE void prefetch_one(const Matrix<T, Rank, 1, true, Stride>& array, const Where& at) const {
    if constexpr (P::slice_rows) {
      constexpr int warp_rows = warp_size / P::row_lanes;
      KEEP_ROLLED for (int i = int(down % warp_rows); i < this->size && this->lane.has(i); i += warp_rows)
        prefetch_to_l2(array.start(at, i64(this->lane.column(i)) * array.column_stride()));
    }
  }
};
