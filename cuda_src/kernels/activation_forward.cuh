#pragma once
#include "kernels/formula.cuh"

template <class P> DEVICE void activation_forward(const P& p) {
  Tile<P> tile(p);
  for_each_result(p, tile, [&](typename P::Index row, const RowInputs<P>& in, const typename P::Math* y) {
    if (in.is_live || (row < tile.band.end && !P::keep_y)) p.y.store(tile.lane, in.where, y);
  });
}
