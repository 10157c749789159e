// An activation's forward pass, quantised with a scale for each row. A block holds whole rows in registers while it
// finds their amaxes, so x is read once.
//
// A row too wide for that is swept twice: once for the amax, and once to store. If such rows are few, several blocks
// share each. Each sweep is then a launch, and the first leaves every block's amax in p.amaxes.
#pragma once
#include "common/store.cuh"
#include "kernels/formula.cuh"

// Moves the tile along its rows, and calls for_each_result at each place. As a generic lambda, NVRTC would take this
// for a host function.
template <class P, class Use> DEVICE void sweep(const P& p, Tile<P>& tile, Use use) {
  using Index = typename P::Index;
  Index first = tile.lane.first, step = Index(blockDim.x) * Tile<P>::size * (P::has_amaxes ? Index(p.tiles.value) : 1);
  // A window needs all threads, even those past the row's end.
  for (; P::window ? tile.lane.first - first < tile.lane.width : tile.lane.has(0); tile.lane.first += step)
    for_each_result(p, tile, use);
  tile.lane.first = first;
}

// A wide row's loads can take far more registers than its results, since an element that is loaded alone takes a whole
// one. So the row is loaded and computed in P::pieces pieces, one after another. The registers saved make room for a
// second block on the multiprocessor, which works while this one waits.
template <class P, class Put> DEVICE void quantize_in_pieces(const P& p, const Tile<P>& tile, Put store) {
  using Index = typename P::Index;
  Index row = tile.band.begin;  // the block has only this one
  if (row >= tile.band.end) return;
  auto piece_at = [&](int n) {
    Tile<P> piece = tile;
    piece.lane.first += n * Index(blockDim.x) * Tile<P>::size;
    // Only the last piece meets the row's end. A made-up width lets the compiler drop the others' bounds checks.
    if (n + 1 < P::pieces) piece.lane.width = piece.lane.first + 2 * warp_size * Tile<P>::size;
    return piece;
  };
  typename P::Math y[P::pieces][Tile<P>::size] = {};
  RowInputs<P> in;
  u32 amax = 0;
  UNROLL for (int n = 0; n < P::pieces; ++n) {
    Tile<P> piece = piece_at(n);
    in = RowInputs<P>(p, piece, row);
    if (in.is_live) compute_row(p, piece, in, band_inputs(p, piece), y[n]);
    amax = greater(amax, amax_of(piece.lane, y[n]));
  }
  amax = reduce_row<P>(amax, Larger());
  UNROLL for (int n = 0; n < P::pieces; ++n) store(piece_at(n).lane, row, in, y[n], amax);
}

template <class P> DEVICE void quantize_band(const P& p, Tile<P> tile) {
  using Index = typename P::Index;
  using Math = typename P::Math;
  auto store = [&](const typename Tile<P>::Columns& lane, Index row, const RowInputs<P>& in, const Math* y, u32 amax) {
    if (row < tile.band.end) p.store.put_at(lane, in.where, row, y, amax, {}, in.is_live);
  };
  if constexpr (P::pieces > 1) {
    quantize_in_pieces(p, tile, store);
  } else if constexpr (P::has_amaxes) {
    Index own = tile.band.begin;  // the block's only row
    if (own >= tile.band.end) return;
    u32 amax = 0;
    if constexpr (P::finds_amax) {
      sweep(p, tile, [&](Index, const RowInputs<P>&, const Math* y) { amax = greater(amax, amax_of(tile.lane, y)); });
      amax = reduce_row<P>(amax, Larger());
      if (threadIdx.x == 0) p.amaxes.store(Row<Index, 2>{own, tile.number}, i32(amax));
    } else {
      for (Index n = Index(threadIdx.x); n < Index(p.tiles.value); n += Index(blockDim.x))
        amax = greater(amax, u32(p.amaxes.load(Row<Index, 2>{own, n}).template get<i32>()));
      amax = reduce_row<P>(amax, Larger());
      sweep(p, tile, [&](Index row, const RowInputs<P>& in, const Math* y) { store(tile.lane, row, in, y, amax); });
    }
  } else if constexpr (P::sweeps) {
    u32 amax = 0;
    sweep(p, tile, [&](Index, const RowInputs<P>&, const Math* y) { amax = greater(amax, amax_of(tile.lane, y)); });
    amax = reduce_row<P>(amax, Larger());
    sweep(p, tile, [&](Index row, const RowInputs<P>& in, const Math* y) { store(tile.lane, row, in, y, amax); });
  } else {
    for_each_result(p, tile, [&](Index row, const RowInputs<P>& in, const Math* y) {
      store(tile.lane, row, in, y, reduce_row<P>(amax_of(tile.lane, y), Larger()));
    });
  }
}

template <class P> DEVICE void quantize_rows(const P& p) {
  if constexpr (follows_live_rows<decltype(P::bands)> && !P::loops)
    for_each_live_band(p, Tile<P>(p), [&](const Tile<P>& tile) { quantize_band(p, tile); });
  else quantize_band(p, Tile<P>(p));
}
