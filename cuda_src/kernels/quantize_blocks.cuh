// An activation's forward pass, quantised with a scale for each block of columns or one for the tensor.
// The threads that share a block lie in one warp, and combine their amaxes by shuffles.
#pragma once
#include "common/store.cuh"
#include "kernels/formula.cuh"

template <class P> DEVICE void quantize_blocks(const P& p) {
  using Index = typename P::Index;
  Tile<P> tile(p);
  auto known = p.store.fetch(tile.lane, Index(0), true);  // the same for every row
  for_each_result(p, tile, [&](Index row, const RowInputs<P>& in, const typename P::Math* y) {
    u32 amax = shared_amax<P>(p.store, amax_of(tile.lane, y));
    if (row < tile.band.end) p.store.put_at(tile.lane, in.where, row, y, amax, known, in.is_live);
  });
}
