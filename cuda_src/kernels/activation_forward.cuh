// An activation's forward pass, by the formula in formula.cuh. A block takes one tile of a band. Each thread loads its
// columns of a row, computes y and stores it, and shares no arithmetic with any other.
#pragma once
#include "kernels/formula.cuh"

// Stores the FP8 copy of x that backward will read instead of x. Its padding rows are zeros.
template <class P> DEVICE void save_input(const P& p, const Tile<P>& tile, const RowInputs<P>& in) {
  using Math = typename P::Math;
  Math gate[Tile<P>::size], up[Tile<P>::size];
  UNROLL for (int i = 0; i < Tile<P>::size; ++i) {
    gate[i] = in.is_live ? in.x.template gate<Math>(i) : 0;
    up[i] = in.is_live ? in.x.template up<Math>(i) : 0;
  }
  p.saved.store(tile.lane, in.where, gate, up);
}

template <class P> DEVICE void activation_forward(const P& p) {
  Tile<P> tile(p);
  for_each_result(
      p, tile,
      [&](typename P::Index row, const RowInputs<P>& in, const typename P::Math* y) {
        if (row >= tile.band.end) return;
        if (in.is_live || !P::keep_y) p.y.store(tile.lane, in.where, y);
        if constexpr (P::has_saved) save_input(p, tile, in);
      },
      p.y, p.saved);
}
