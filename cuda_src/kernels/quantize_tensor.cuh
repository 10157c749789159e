// One scale for all. With a given scale, one pass stores the data and finds the amax; else there is a pass for each.
#pragma once
#include "kernels/quantized_store.cuh"

template <class P> DEVICE void quantize_tensor(const P& p) {
  using Index = typename P::Index;
  Tile<P> tile(p);
  constexpr Row<Index> only = {};
  // While the amax is being found this may be stale, which costs a needless atomic at worst.
  auto amax_so_far = p.amax.load(only);
  auto given = p.given_scale.load(only);
  for_each_result(p, tile, [&](Index row, const RowInputs<P>& in, const typename P::Math* y) {
    u32 known = size_bits(amax_so_far.template get<float>());
    if constexpr (P::finds_amax) {
      u32 amax = reduce_lanes<warp_size>(amax_of(tile.lane, y), Larger());
      if (amax > known && (threadIdx.y * blockDim.x + threadIdx.x) % warp_size == 0) raise_to(p.amax.start(only), amax);
    }
    if constexpr (P::has_data) {
      float value = given.template get<float>();
      Scale scale = P::has_given_scale ? Scale{value, quick_reciprocal(value)} : scale_of(p, known);
      if (row == 0 && tile.thread == 0 && row < tile.band.end) p.tensor_scale.store(only, scale.value);
      if (!in.is_live) scale.inverse = 1;
      if (row < tile.band.end) store_data(p, tile.lane, in, y, scale);
    }
  });
}
