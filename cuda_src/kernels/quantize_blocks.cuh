// A scale for each block of columns. A block is one strip, so its amax takes shuffles alone.
#pragma once
#include "kernels/quantized_store.cuh"

template <class P> DEVICE void quantize_blocks(const P& p) {
  using Index = typename P::Index;
  Tile<P> tile(p);
  for_each_result(p, tile, [&](Index row, const RowInputs<P>& in, const typename P::Math* y) {
    Scale scale = scale_of(p, reduce_lanes<P::strip>(amax_of(tile.lane, y), Larger()));
    if (row >= tile.band.end) return;
    if (in.is_live || !P::keep_data) store_data(p, tile.lane, in, y, scale);
    if (threadIdx.x % P::strip || !tile.lane.has(0)) return;
    Index block = Index(u64(tile.thread) / P::strip);
    if (in.is_live || !P::keep_scale) p.scales.store(in.where, row, block, scale.value);
    p.scales.pad(row, block, Index(p.rows));
  });
}
