// What every activation kernel shares: the loads of one row, and y = scale * f(min(a, limit)) * (clip(u) + offset).
//
// P is the struct that the plan generates. Beside what Tile needs, it has the arrays x, bias, scale and mask, the
// functors `function` and `up_function`, the numbers limit and offset, and a has_ flag for each that may be Absent.
#pragma once
#include "common/math.cuh"
#include "common/pairs.cuh"
#include "common/tile.cuh"

enum class Clamp { none, before_bias, after_bias, after_activation };

// The two factors of one element of y, and whether the clamps let a gradient through.
template <class Math> struct Factors {
  Curve<Math> gate, up;
  bool gate_is_clamped, up_is_clamped;

  DEVICE Math product() const { return gate.value * up.value; }
};

template <class P, class X, class Bias> DEVICE auto factors(const P& p, const X& x, const Bias& bias, int i) {
  using Math = typename P::Math;
  Factors<Math> f = {{}, {1, 0}, false, false};
  auto clamp_gate = [&]([[maybe_unused]] Clamp position, [[maybe_unused]] Math& a) {
    if constexpr (P::has_limit) {
      if (P::clamp != position) return;
      f.gate_is_clamped = a > p.limit;
      a = nan_min(a, p.limit);
    }
  };
  Math a = x.template gate<Math>(i);
  clamp_gate(Clamp::before_bias, a);
  if constexpr (P::has_gate_bias) a += bias.template gate<Math>(i);
  clamp_gate(Clamp::after_bias, a);
  f.gate = p.function(a);
  clamp_gate(Clamp::after_activation, f.gate.value);

  if constexpr (P::gated) {
    constexpr bool bias_comes_last = P::clamp == Clamp::before_bias;
    Math u = x.template up<Math>(i);
    if constexpr (P::has_up_bias && !bias_comes_last) u += bias.template up<Math>(i);
    if constexpr (P::has_limit) {
      f.up_is_clamped = magnitude(u) > p.limit;
      u = nan_max(nan_min(u, p.limit), -p.limit);
    }
    if constexpr (P::has_up_bias && bias_comes_last) u += bias.template up<Math>(i);
    f.up = p.up_function(u);
    if constexpr (P::has_offset) f.up.value += p.offset;
  }
  return f;
}

template <class P> struct RowInputs {
  using Math = typename P::Math;
  using Where = decltype(P::outer.split(typename P::Index()));
  using Columns = typename Tile<P>::Columns;

  bool is_live;
  Where where;
  decltype(P::x.load(Columns(), Where())) x;
  decltype(P::dy.load(Columns(), Where())) dy;
  decltype(P::scale.load(Where())) scale;

  // A padding row is never read.
  DEVICE RowInputs(const P& p, const Tile<P>& tile, typename P::Index row) {
    where = p.outer.split(row);
    is_live = row < tile.band.live_end;
    if constexpr (P::has_mask) is_live = is_live && p.mask.load(where).template get<bool>();
    if (!is_live) return;
    x = p.x.load(tile.lane, where);
    dy = p.dy.load(tile.lane, where);
    scale = p.scale.load(where);
    tile.prefetch_after(row, p, p.x, p.dy);
  }

  DEVICE Math scaled(Math value) const {
    if constexpr (P::has_scale) return value * scale.template get<Math>();
    else return value;
  }
};

// The bias of the band's expert. A band of padding has no expert.
template <class P> DEVICE auto load_bias(const P& p, const Tile<P>& tile) {
  Row<typename P::Index> expert = {tile.band.expert};
  decltype(p.bias.load(tile.lane, expert)) bias = {};
  if (tile.band.begin < tile.band.live_end) bias = p.bias.load(tile.lane, expert);
  return bias;
}

// Calls use(row, inputs, y) for each of the thread's rows, with y unrounded, and zero where the row is not live.
template <class P, class Use> DEVICE void for_each_result(const P& p, const Tile<P>& tile, Use use) {
  using Index = typename P::Index;
  auto bias = load_bias(p, tile);
  tile.for_each_row([&](Index row) { return RowInputs<P>(p, tile, row); }, [&](Index row, const RowInputs<P>& in) {
    typename P::Math y[Tile<P>::size] = {};
    if (in.is_live) {
      UNROLL for (int i = 0; i < Tile<P>::size; ++i) y[i] = in.scaled(factors(p, in.x, bias, i).product());
    }
    use(row, in, y);
  });
}
