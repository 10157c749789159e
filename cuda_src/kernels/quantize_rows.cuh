// A scale for each row. The row waits in its block's registers while the amax is found, so x is read once.
// A row too wide for that is swept twice, a tile at a time.
#pragma once
#include "kernels/quantized_store.cuh"

// Not a generic lambda, which NVRTC takes for a host function.
template <class P, class Use> DEVICE void sweep(const P& p, Tile<P>& tile, Use use) {
  typename P::Index first = tile.lane.first, step = typename P::Index(blockDim.x) * Tile<P>::size;
  // A window needs all threads, even those past the row's end.
  for (; P::window ? tile.lane.first - first < tile.lane.width : tile.lane.has(0); tile.lane.first += step)
    for_each_result(p, tile, use);
  tile.lane.first = first;
}

template <class P> DEVICE void quantize_rows(const P& p) {
  using Index = typename P::Index;
  using Math = typename P::Math;
  Tile<P> tile(p);
  auto store = [&](Index row, const RowInputs<P>& in, const Math* y, Scale scale) {
    if (row >= tile.band.end) return;
    if (in.is_live || !P::keep_data) store_data(p, tile.lane, in, y, scale);
    if (tile.lane.first == 0 && (in.is_live || !P::keep_scale)) p.scales.store(in.where, row, Index(0), scale.value);
  };
  if constexpr (P::sweeps) {
    u32 amax = 0;
    sweep(p, tile, [&](Index, const RowInputs<P>&, const Math* y) { amax = greater(amax, amax_of(tile.lane, y)); });
    Scale scale = scale_of(p, reduce_row<P>(amax, Larger()));
    sweep(p, tile, [&](Index row, const RowInputs<P>& in, const Math* y) { store(row, in, y, scale); });
  } else {
    for_each_result(p, tile, [&](Index row, const RowInputs<P>& in, const Math* y) {
      store(row, in, y, scale_of(p, reduce_row<P>(amax_of(tile.lane, y), Larger())));
    });
  }
}
