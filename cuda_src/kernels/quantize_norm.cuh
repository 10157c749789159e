// A norm's forward pass, with y quantised. Each thread takes its columns of a single row. The row's threads add up the
// squares, as in norm.cuh, and then those that share a scale combine their amaxes.
#pragma once
#include "common/store.cuh"
#include "kernels/norm_terms.cuh"

template <class P> DEVICE void quantize_norm(const P& p) {
  using Index = typename P::Index;
  using Math = typename P::Math;
  NormTile<P> tile(p);
  Index row = tile.band.begin + tile.down, entry = tile.entry(p, row);
  bool exists = row < tile.band.end;
  NormInputs<P> in(p, tile, row);
  auto weights = p.weight.load(tile.lane, Row<Index>{tile.group});
  auto known = p.store.fetch(tile.lane, entry, exists);

  Math squares = 0, y[Tile<P>::size];
  if constexpr (!P::has_row_sums) squares = sum_over_row(tile, in.sums(p, tile.lane, weights)).squares;
  else if (exists) squares = p.row_sums.load(Row<Index, 2>{entry, 0}).template get<Math>();
  Math r = inverse_root(p.mean_factor * squares + p.eps);
  UNROLL for (int i = 0; i < Tile<P>::size; ++i) {
    auto t = in.terms(p, weights, i);
    y[i] = t.w * (t.u * r) * t.after;
  }
  u32 amax = shared_amax<P>(p.store, amax_of(tile.lane, y));
  if (exists) p.store.put(tile.lane, entry, y, amax, known);
}
