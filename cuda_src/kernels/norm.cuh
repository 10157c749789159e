// A norm, and with a dy its gradients. In the terms of norm_terms.cuh, with t the gradient at n, du = r (t - n
// mean_factor sum(t n)).
//
// The threads of a row hold it in registers, add up its sums together, and then each stores its own columns. If a block
// cannot hold a row, norm_row_sums has run before and left the sums in p.row_sums.
#pragma once
#include "kernels/norm_terms.cuh"

template <class P> DEVICE void norm(const P& p) {
  using Index = typename P::Index;
  using Math = typename P::Math;
  constexpr int size = Tile<P>::size;
  // Results are stored a chunk at a time, so that few wait in registers. Very short chunks are stored all at once.
  // clang-format off
  using Stored = Lane<Index, P::chunk, P::chunk < 4 ? P::chunks : 1, P::strip * P::chunk, P::ragged>;
  // clang-format on
  NormTile<P> tile(p);
  // A wide row and its gate fill the registers, so the forward pass loads the weights only after the sums.
  constexpr bool weights_wait = P::has_gate && !P::has_dy && P::row_spans_warps && P::chunks > 2;
  typename NormInputs<P>::Weights weights = {};
  if constexpr (!weights_wait) weights = p.weight.load(tile.lane, Row<Index>{tile.group});
  Math weight_sums[size] = {};
  auto fetch = [&](Index row) { return NormInputs<P>(p, tile, row); };
  auto use = [&](Index row, NormInputs<P> in) {
    NormSums<Math> sums = {};
    if constexpr (!P::has_row_sums) sums = in.sums(p, tile.lane, weights);
    if constexpr (weights_wait) weights = p.weight.load(tile.lane, Row<Index>{tile.group});
    if constexpr (!P::has_row_sums) sums = sum_over_row(tile, sums);
    if (row >= tile.band.end) return;
    if constexpr (P::holds_one_row) tile.prefetch(p, row);  // not sooner, or the cache must hold two rows
    if constexpr (P::has_zero) {                            // the plan passes a zero where registers are short
      forget_decoded(in.x, p.zero), forget_decoded(in.gate, p.zero), forget_decoded(in.dy, p.zero);
      if constexpr (P::has_dy) forget_decoded(weights, p.zero);
    }
    if constexpr (P::has_row_sums) {
      sums.squares = p.row_sums.load(Row<Index, 2>{tile.entry(p, row), 0}).template get<Math>();
      sums.dot = p.row_sums.load(Row<Index, 2>{tile.entry(p, row), 1}).template get<Math>();
    }
    Math r = inverse_root(p.mean_factor * sums.squares + p.eps), along_n = p.mean_factor * sums.dot * r;
    UNROLL for (int first = 0; first < size; first += Stored::size) {
      Stored stored = {tile.lane.column(first), tile.lane.width};
      if (Stored::size < size && !stored.has(0)) continue;  // also stops the compiler interleaving the chunks
      Math y[Stored::size], dx[Stored::size], dgate[Stored::size];
      UNROLL for (int i = 0; i < Stored::size; ++i) {
        auto t = in.terms(p, weights, first + i);
        Math n = t.u * r, du = r * (t.dy * t.w * t.after - n * along_n);
        y[i] = t.w * n * t.after;
        dx[i] = P::gate_before_norm ? du * t.f.value : du;
        dgate[i] = P::gate_before_norm ? du * t.x * t.f.slope : t.dy * t.w * t.f.slope * n;
        weight_sums[first + i] += t.dy * t.after * n;
      }
      p.y.store(stored, in.where, y);
      p.dx.store(stored, in.where, dx);
      p.dgate.store(stored, in.where, dgate);
    }
  };
  if constexpr (P::holds_one_row) tile.row_by_row(fetch, use);
  else tile.for_each_row(fetch, use);
  tile.store_sums(p, p.dweight_of_band, weight_sums);
}
