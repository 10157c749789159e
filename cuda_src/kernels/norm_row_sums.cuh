// The first of a norm's two passes, for rows that a block cannot hold: it only finds their NormSums.
// p.tiles_per_row blocks step along a row side by side. Each stores its own sums, for sum_partials to add up.
#pragma once
#include "kernels/norm_terms.cuh"

template <class P> DEVICE void norm_row_sums(const P& p) {
  using Index = typename P::Index;
  NormTile<P> tile(p);
  Index row = tile.band.begin + tile.down, tiles_per_row = Index(p.tiles_per_row);
  bool is_live = row < tile.band.end;
  NormSums<typename P::Math> sums = {};
  KEEP_ROLLED for (; is_live && tile.lane.has(0); tile.lane.first += tiles_per_row * Index(blockDim.x) * Tile<P>::size)
    sums = sums + NormInputs<P>(p, tile, row).sums(p, tile.lane, p.weight.load(tile.lane, Row<Index>{tile.group}));
  sums = sum_over_row(tile, sums);
  if (!is_live || threadIdx.x) return;
  Index entry = tile.entry(p, row) * tiles_per_row + tile.number;
  p.sums_of_tile.store(Row<Index, 2>{entry, 0}, sums.squares);
  p.sums_of_tile.store(Row<Index, 2>{entry, 1}, sums.dot);
}
