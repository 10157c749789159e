// y = data * scale. The plan keeps each run of columns within one block.
#pragma once
#include "common/scales.cuh"
#include "common/tile.cuh"

template <class P> DEVICE void dequantize(const P& p) {
  using Index = typename P::Index;
  Tile<P> tile(p);
  Index row = tile.band.begin + Index(threadIdx.y);
  if (row >= tile.band.end) return;
  auto where = p.outer.split(row);
  auto codes = p.data.load(tile.lane, where);
  float y[Tile<P>::size], scale = 0;
  UNROLL for (int i = 0; i < Tile<P>::size; ++i) {
    if (i % P::chunk == 0 && tile.lane.has(i)) scale = p.scales.load(where, row, p.block.divide(tile.lane.column(i)));
    y[i] = multiply_unflushed(codes.template get<float>(i), scale);
  }
  p.y.store(tile.lane, where, y);
}
