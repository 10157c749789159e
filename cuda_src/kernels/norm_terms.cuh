// What the norms' kernels share. n = u r, with r = 1 / sqrt(mean_factor sum(u^2) + eps).
// Either u = x and y = w n f(gate), or, with the gate before the norm, u = x f(gate) and y = w n.
// The L2 norm has mean_factor 1, and neither gate nor weight.
#pragma once
#include "kernels/norm_tile.cuh"

template <class Math> struct NormSums {
  Math squares, dot;  // sum(u^2), and sum(u t) with t the gradient at n

  DEVICE NormSums operator+(const NormSums& other) const { return {squares + other.squares, dot + other.dot}; }
};

template <class Math> DEVICE NormSums<Math> exchange_lanes(NormSums<Math> sums, int lane_xor) {
  return {exchange_lanes(sums.squares, lane_xor), exchange_lanes(sums.dot, lane_xor)};
}

// Adds a zero that the compiler cannot know to be one. It must then decode these values again where they are next used.
// Otherwise it keeps each as a float, with all that was computed from it, and a wide row runs out of registers.
template <class T, int Size, int Access> DEVICE void forget_decoded(Loaded<T, Size, Access>& loaded, u32 zero) {
  UNROLL for (auto& bits : loaded.bits) {
    UNROLL for (u32& word : bits.word) word += zero;
  }
}

DEVICE void forget_decoded(Absent::Zero, u32) {}

template <class P> struct NormInputs {
  using Math = typename P::Math;
  using Where = decltype(static_cast<NormTile<P>*>(nullptr)->where(P(), 0));
  using Columns = typename Tile<P>::Columns;
  using Weights = decltype(P::weight.load(Columns(), Row<typename P::Index>()));

  Where where;
  decltype(P::x.load(Columns(), Where())) x;
  decltype(P::gate.load(Columns(), Where())) gate;
  decltype(P::dy.load(Columns(), Where())) dy;

  DEVICE NormInputs(const P& p, const NormTile<P>& tile, typename P::Index row) {
    where = tile.where(p, row);
    if (row >= tile.band.end) return;
    x = p.x.load(tile.lane, where);
    gate = p.gate.load(tile.lane, where);
    dy = p.dy.load(tile.lane, where);
    if constexpr (!P::holds_one_row) tile.prefetch(p, row);
  }

  // What is known of one column without the row's sums.
  struct Terms {
    Math x, u, w, dy, after;  // after: f(gate) if it multiplies the norm's result, else 1
    Curve<Math> f;
  };

  DEVICE Terms terms(const P& p, const Weights& weights, int i) const {
    Curve<Math> f = P::has_gate ? p.function(gate.template get<Math>(i)) : Curve<Math>{1, 0};
    Math value = x.template get<Math>(i), w = P::has_weight ? weights.template get<Math>(i) + p.weight_offset : 1;
    if constexpr (P::gate_before_norm) return {value, value * f.value, w, dy.template get<Math>(i), 1, f};
    else return {value, value, w, dy.template get<Math>(i), f.value, f};
  }

  // The sums over this thread's columns.
  DEVICE NormSums<Math> sums(const P& p, const Columns& lane, const Weights& weights) const {
    NormSums<Math> sums = {};
    UNROLL for (int i = 0; i < Columns::size; ++i) {
      Terms t = terms(p, weights, i);
      Math at_n = t.dy * t.w * t.after;
      if (lane.has(i)) sums = sums + NormSums<Math>{t.u * t.u, P::has_dy ? at_n * t.u : 0};
    }
    return sums;
  }
};

template <class P, class Math> DEVICE NormSums<Math> sum_over_row(const NormTile<P>& tile, NormSums<Math> sums) {
  if constexpr (P::has_dy) return tile.sum_along_row(sums);
  else return {tile.sum_along_row(sums.squares), 0};
}
