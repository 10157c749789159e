// The producers of quantize_squares, which compute the values that it stores. Backward, in activation_backward.cuh, is
// a third. A producer's `compute` fills a thread's columns of each part (parts.cuh) of a row. They start as zeros,
// which a row that is not live keeps.
#pragma once
#include "kernels/activation_backward.cuh"
#include "kernels/parts.cuh"

// Produces y.
template <class P> struct Forward {
  const P& p;
  Tile<P> tile;

  DEVICE explicit Forward(const P& p) : p(p), tile(p) {}

  template <class Band, class Math>
  DEVICE void compute(typename P::Index, const RowInputs<P>& in, const Band& band, Math* y, Math*) {
    if (in.is_live) compute_row(p, tile, in, band, y);
  }

  DEVICE void finish_band() {}
};

// Produces a packed dx as a single part, for when gates and ups share a scale or a thread's 8 columns. A thread takes
// columns of dx in the order of memory. With a P::short_run, they hold whole pairs of a gate and its up. Otherwise it
// looks up each column's pair, so every pair is loaded and computed twice.
template <class P> struct PackedGradient {
  using Index = typename P::Index;
  using Math = typename P::Math;
  static constexpr int size = Tile<P>::size;
  const P& p;
  Tile<P> tile;

  // Without short runs, `compute` does its own loads. An empty lane keeps the kernel from loading anything.
  DEVICE explicit PackedGradient(const P& p) : p(p), tile(p) {
    if (!P::short_run) tile.lane.first = tile.lane.width;
  }

  template <class Band>
  DEVICE void differentiate(const RowInputs<P>& in, const Band& band, int i, Math& dgate, Math& dup) const {
    auto f = factors<true>(p, in.x, band, i);
    Math dy = in.scaled(in.dy.template get<Math>(i));
    dgate = f.gate_is_clamped ? 0 : f.by_gate() * dy;
    dup = f.up_is_clamped ? 0 : f.by_up() * dy;
  }

  template <class Band> DEVICE void compute(Index row, const RowInputs<P>& in, const Band& band, Math* dx, Math*) {
    if (!in.is_live) return;
    if constexpr (P::short_run) {
      using Runs = Woven<Absent, P::short_run, P::gate_first>;
      UNROLL for (int i = 0; i < size; ++i)
        differentiate(in, band, i, dx[Runs::position(i, true)], dx[Runs::position(i, false)]);
    } else {
      UNROLL for (int first = 0; first < part_size; first += size) {
        Index column = tile.thread * part_size + first, runs = p.packed_run.divide(column);
        if (column >= Index(p.stored_width)) return;
        Tile<P> pairs = tile;
        pairs.lane.first = column - (runs + 1) / 2 * Index(p.packed_run.value);
        RowInputs<P> of_pairs(p, pairs, row);
        auto of_band = band_inputs(p, pairs);
        UNROLL for (int i = 0; i < size; ++i) {
          Math dgate, dup;
          differentiate(of_pairs, of_band, i, dgate, dup);
          dx[first + i] = runs % 2 != P::gate_first ? dgate : dup;
        }
      }
    }
  }

  DEVICE void finish_band() {}
};
