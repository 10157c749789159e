// The first pass over rows that are too wide for a block's registers. A block sweeps one row.
#pragma once
#include "kernels/norm_terms.cuh"

template <class P> DEVICE void norm_row_sums(const P& p) {
  using Index = typename P::Index;
  Tile<P> tile(p);
  Index row = tile.band.begin;
  NormSums<typename P::Math> sums = {};
  for (; tile.lane.has(0); tile.lane.first += Index(blockDim.x) * Tile<P>::size)
    sums = sums + NormInputs<P>(p, tile, row).sums(p, tile.lane, p.weight.load(tile.lane, Row<Index>{}));
  sums = sum_over_row<P>(sums);
  if (threadIdx.x < 2) p.row_sums.store(Row<Index, 2>{row, Index(threadIdx.x)}, threadIdx.x ? sums.dot : sums.squares);
}
