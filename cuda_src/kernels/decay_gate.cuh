// The decay gate y = -exp(a_log) softplus(x + dt_bias), and with a dy its gradients. The derivative by a_log is y. A
// block takes one tile of a band. Each thread computes exp(a_log) once for its columns, and keeps their sums for the
// two parameters' gradients in registers.
#pragma once
#include "activations/softplus.cuh"
#include "common/reduce.cuh"
#include "common/tile.cuh"

template <class P> DEVICE void decay_gate(const P& p) {
  using Index = typename P::Index;
  using Math = typename P::Math;
  constexpr int size = Tile<P>::size;
  Tile<P> tile(p);
  auto bias = p.dt_bias.load(tile.lane, Row<Index>{});
  Math rate[size] = {}, bias_sums[size] = {}, rate_sums[size] = {};
  UNROLL for (int i = 0; i < size; ++i) {
    if (P::chunk_is_in_one_head && i % P::chunk) rate[i] = rate[i - i % P::chunk];
    else if (tile.lane.has(i))
      rate[i] = -exp(p.a_log.load(Row<Index>{p.head_width.divide(tile.lane.column(i))}).template get<Math>());
  }

  struct Inputs {
    decltype(p.outer.split(Index())) where;
    decltype(p.x.load(tile.lane, where)) x;
    decltype(p.dy.load(tile.lane, where)) dy;
  };
  auto fetch = [&](Index row) {
    Inputs in;
    in.where = p.outer.split(row);
    if (row < tile.band.end) in.x = p.x.load(tile.lane, in.where), in.dy = p.dy.load(tile.lane, in.where);
    tile.prefetch_after(row, p, p.x, p.dy);
    return in;
  };
  tile.for_each_row(fetch, [&](Index row, const Inputs& in) {
    if (row >= tile.band.end) return;
    Math y[size], dx[size];
    UNROLL for (int i = 0; i < size; ++i) {
      Curve<Math> f = Softplus<Math>()(in.x.template get<Math>(i) + bias.template get<Math>(i));
      Math dy = in.dy.template get<Math>(i);
      y[i] = rate[i] * f.value;
      dx[i] = rate[i] * f.slope * dy;
      bias_sums[i] += dx[i];
      rate_sums[i] += dy * y[i];
    }
    p.y.store(tile.lane, in.where, y);
    p.dx.store(tile.lane, in.where, dx);
  });
  store_column_sums(p.ddt_bias_of_band, tile.lane, tile.band_number, bias_sums);
  store_column_sums(p.da_log_of_band, tile.lane, tile.band_number, rate_sums);
}
