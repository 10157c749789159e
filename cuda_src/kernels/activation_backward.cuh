// An activation's backward pass: dx, and where they are wanted y and the gradients of the scale, the bias and the
// parameters. A block takes one tile of a band. Its threads keep the sums down their columns in registers from row to
// row. Sums that cross blocks go to the workspace, for sum_partials to finish.
#pragma once
#include "common/reduce.cuh"
#include "kernels/formula.cuh"

// One thread's work. The quantising kernels use it too, with an Absent dx.
template <class P> struct Backward {
  using Math = typename P::Math;
  using Index = typename P::Index;
  static constexpr int size = Tile<P>::size;

  const P& p;
  Tile<P> tile;
  Math bias_sums[P::gated ? 2 * size : size] = {};  // gates, then ups
  Math scale_total[1] = {};
  ParameterSums<P, decltype(P::function)> function_sums;
  ParameterSums<P, decltype(P::up_function)> up_function_sums;

  DEVICE explicit Backward(const P& p) : p(p), tile(p) {}

  // Computes and stores the thread's columns of a live row, and returns their term of dscale.
  template <bool LargeAngles = false, class Band>
  DEVICE Math live_row(const RowInputs<P>& in, const Band& band, Math* dgate, Math* dup) {
    if constexpr (!LargeAngles && decltype(band.function)::has_angles) {
      if (has_large_angle(p, tile, in.x, band)) return live_row<true>(in, band, dgate, dup);
    }
    Math y[size], dscale = 0;
    UNROLL for (int i = 0; i < size; ++i) {
      auto f = factors<LargeAngles>(p, in.x, band, i);
      Math dy = in.dy.template get<Math>(i), scaled_dy = in.scaled(dy);
      Math at_gate = f.by_gate() * scaled_dy, at_up = f.by_up() * scaled_dy;
      dgate[i] = f.gate_is_clamped ? 0 : at_gate;
      dup[i] = f.up_is_clamped ? 0 : at_up;
      y[i] = in.scaled(f.product());
      if (tile.lane.has(i)) dscale += dy * f.product();

      // A bias that is added after the clamp has a gradient even where x has none.
      constexpr bool clamps_miss_bias = P::clamp == Clamp::before_bias;
      bias_sums[i] += clamps_miss_bias ? at_gate : dgate[i];
      if constexpr (P::gated) bias_sums[size + i] += clamps_miss_bias ? at_up : dup[i];

      // The parameters still have a gradient where the function's input is clamped, but not where its result is.
      bool result_is_clamped = P::clamp == Clamp::after_activation && f.gate_is_clamped;
      if (!result_is_clamped) function_sums.add(tile, i, f.gate, f.up.value * scaled_dy);
      up_function_sums.add(tile, i, f.up, f.gate.value * scaled_dy);
    }
    p.dx.store(tile.lane, in.where, dgate, dup);
    p.y.store(tile.lane, in.where, y);
    return dscale;
  }

  DEVICE void padding_row(const RowInputs<P>& in) {
    Math zeros[size] = {};
    p.padding_dx.store(tile.lane, in.where, zeros, zeros);
    if constexpr (!P::keep_y) p.y.store(tile.lane, in.where, zeros);
  }

  // A band that is all padding skips the reduction and its barriers.
  DEVICE Math sum_over_row(Math own) const {
    return P::has_padding && tile.band.begin >= tile.band.live_end ? 0 : reduce_row<P>(own);
  }

  // One scale for all rows has a partial sum for each block, and a row of several tiles one for each tile. Otherwise
  // the block has the row's whole sum.
  DEVICE void finish_dscale(Index row, const RowInputs<P>& in, Math dscale) {
    if constexpr (P::has_dscale_of_block) {
      scale_total[0] += dscale;
    } else if constexpr (P::has_dscale_of_tile) {
      dscale = sum_over_row(dscale);
      if (threadIdx.x != 0 || row >= tile.band.end) return;
      p.dscale_of_tile.store(Row<Index, 2>{tile.number, row}, dscale);
      if (tile.number == 0) p.row_is_live.store(Row<Index>{row}, in.is_live);
    } else if constexpr (P::has_dscale) {
      dscale = sum_over_row(dscale);
      if (threadIdx.x == 0 && (in.is_live || (row < tile.band.end && !P::keep_dscale)))
        p.dscale.store(in.where, dscale);
    }
  }

  // Every thread of the block must call it. `dgate` and `dup` are filled for a live row.
  template <class Band>
  DEVICE void compute(Index row, const RowInputs<P>& in, const Band& band, Math* dgate, Math* dup) {
    Math dscale = 0;
    if (in.is_live) dscale = live_row(in, band, dgate, dup);
    else if (P::has_padding && row < tile.band.end) padding_row(in);
    finish_dscale(row, in, dscale);
  }

  DEVICE void finish_band() {
    if constexpr (P::has_dbias_of_band) {
      sum_columns(bias_sums);
      if (threadIdx.y == 0)
        p.dbias_of_band.store(tile.lane, Row<Index>{tile.band_number}, bias_sums, bias_sums + (P::gated ? size : 0));
    }
    store_block_sum<Index>(p.dscale_of_block, scale_total);
    function_sums.store(p.function, tile);
    up_function_sums.store(p.up_function, tile);
  }
};

template <class P> DEVICE void activation_backward(const P& p) {
  using Index = typename P::Index;
  Backward<P> work(p);
  for_each_input(
      p, work.tile,
      [&](Index row, const RowInputs<P>& in, const BandInputsOf<P>& band) {
        typename P::Math dgate[Tile<P>::size], dup[Tile<P>::size];
        work.compute(row, in, band, dgate, dup);
      },
      p.dx, p.y);
  work.finish_band();
}
