// What the norms' kernels share. y = w n f(gate), with n = x r and r = 1 / sqrt(mean_factor sum(x^2) + eps).
// The L2 norm has mean_factor 1, and neither gate nor weight.
#pragma once
#include "common/reduce.cuh"
#include "common/tile.cuh"

template <class Math> struct NormSums {
  Math squares, dot;  // of x, and of x with the gradient at n

  DEVICE NormSums operator+(const NormSums& other) const { return {squares + other.squares, dot + other.dot}; }
};

template <class Math> DEVICE NormSums<Math> exchange_lanes(NormSums<Math> sums, int lane_xor) {
  return {exchange_lanes(sums.squares, lane_xor), exchange_lanes(sums.dot, lane_xor)};
}

template <class P> struct NormInputs {
  using Math = typename P::Math;
  using Where = decltype(P::outer.split(typename P::Index()));
  using Columns = typename Tile<P>::Columns;
  using Weights = decltype(P::weight.load(Columns(), Row<typename P::Index>()));

  Where where;
  decltype(P::x.load(Columns(), Where())) x;
  decltype(P::gate.load(Columns(), Where())) gate;
  decltype(P::dy.load(Columns(), Where())) dy;

  DEVICE NormInputs(const P& p, const Tile<P>& tile, typename P::Index row) {
    where = p.outer.split(row);
    if (row >= tile.band.end) return;
    x = p.x.load(tile.lane, where);
    gate = p.gate.load(tile.lane, where);
    dy = p.dy.load(tile.lane, where);
    tile.prefetch_after(row, p, p.x, p.gate, p.dy);
  }

  static DEVICE Math weight(const P& p, const Weights& weights, int i) {
    return P::has_weight ? weights.template get<Math>(i) + p.weight_offset : 1;
  }

  DEVICE Curve<Math> gating(const P& p, int i) const {
    return P::has_gate ? p.function(gate.template get<Math>(i)) : Curve<Math>{1, 0};
  }

  // This thread's part.
  DEVICE NormSums<Math> sums(const P& p, const Columns& lane, const Weights& weights) const {
    NormSums<Math> sums = {};
    UNROLL for (int i = 0; i < Columns::size; ++i) {
      Math value = x.template get<Math>(i), at_n = dy.template get<Math>(i) * weight(p, weights, i) * gating(p, i).value;
      if (lane.has(i)) sums = sums + NormSums<Math>{value * value, P::has_dy ? at_n * value : 0};
    }
    return sums;
  }
};

template <class P, class Math> DEVICE NormSums<Math> sum_over_row(NormSums<Math> sums) {
  if constexpr (P::has_dy) return reduce_row<P>(sums);
  else return {reduce_row<P>(sums.squares), 0};
}
