// y = data * scale, and for NVFP4 also times the tensor's scale. Each thread takes a few chunks of one row. The plan
// keeps a chunk under one scale, which is loaded once for it.
#pragma once
#include "common/scales.cuh"
#include "common/tile.cuh"

template <class P, class L, class Where>
DEVICE void load_codes(const P& p, const L& lane, const Where& where, float* codes) {
  if constexpr (P::in_pairs) {
    auto bytes = p.data.load(lane.in_pairs(), where);
    UNROLL for (int i = 0; i < L::size; ++i) codes[i] = e2m1_to_float(bytes.template get<u32>(i / 2) >> i % 2 * 4);
  } else {
    auto loaded = p.data.load(lane, where);
    UNROLL for (int i = 0; i < L::size; ++i) codes[i] = loaded.template get<float>(i);
  }
}

template <class P> DEVICE void dequantize(const P& p) {
  using Index = typename P::Index;
  Tile<P> tile(p);
  Index row = tile.band.begin + Index(threadIdx.y);
  if (row >= tile.band.end) return;
  auto where = p.outer.split(row);
  auto tensor_scale = p.tensor_scale.load(Row<Index>{});
  float y[Tile<P>::size], scale = 0;
  load_codes(p, tile.lane, where, y);
  UNROLL for (int i = 0; i < Tile<P>::size; ++i) {
    if (i % P::chunk == 0 && tile.lane.has(i)) scale = p.scales.load(where, row, p.block.divide(tile.lane.column(i)));
    y[i] = multiply_unflushed(y[i], scale);
    if constexpr (P::has_tensor_scale) y[i] = multiply_unflushed(y[i], tensor_scale.template get<float>());
  }
  p.y.store(tile.lane, where, y);
}
