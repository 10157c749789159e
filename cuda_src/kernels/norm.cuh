// A norm, and with a dy its gradients. With t the gradient at n:  dx = r (t - n mean_factor sum(t n)).
#pragma once
#include "kernels/norm_terms.cuh"

template <class P> DEVICE void norm(const P& p) {
  using Index = typename P::Index;
  using Math = typename P::Math;
  constexpr int size = Tile<P>::size;
  Tile<P> tile(p);
  auto weights = p.weight.load(tile.lane, Row<Index>{});
  Math weight_sums[size] = {};
  auto fetch = [&](Index row) { return NormInputs<P>(p, tile, row); };
  tile.for_each_row(fetch, [&](Index row, const NormInputs<P>& in) {
    NormSums<Math> sums = {};
    if constexpr (!P::has_row_sums) sums = sum_over_row<P>(in.sums(p, tile.lane, weights));
    if (row >= tile.band.end) return;
    if constexpr (P::has_row_sums) {
      sums.squares = p.row_sums.load(Row<Index, 2>{row, 0}).template get<Math>();
      sums.dot = p.row_sums.load(Row<Index, 2>{row, 1}).template get<Math>();
    }
    Math r = inverse_root(p.mean_factor * sums.squares + p.eps), along_n = p.mean_factor * sums.dot * r;
    Math y[size], dx[size], dgate[size];
    UNROLL for (int i = 0; i < size; ++i) {
      Curve<Math> f = in.gating(p, i);
      Math n = in.x.template get<Math>(i) * r, w = in.weight(p, weights, i), dy = in.dy.template get<Math>(i);
      y[i] = w * n * f.value;
      dx[i] = r * (dy * w * f.value - n * along_n);
      dgate[i] = dy * w * f.slope * n;
      weight_sums[i] += dy * f.value * n;
    }
    p.y.store(tile.lane, in.where, y);
    p.dx.store(tile.lane, in.where, dx);
    p.dgate.store(tile.lane, in.where, dgate);
  });
  store_column_sums(p.dweight_of_band, tile.lane, tile.band_number, weight_sums);
}
