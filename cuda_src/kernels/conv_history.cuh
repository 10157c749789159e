// Copies the new history, or the old one's gradient, where the convolution's own threads would be slow at it. A block
// takes a tile of channels in one band of a sequence's history.
//
// If the history may be updated in place, the band is all of it. No other block then touches these values, and a
// barrier separates the loads of some rows from their stores.
#pragma once
#include "kernels/conv_common.cuh"

template <class P> DEVICE void conv_history(const P& p) {
  using Index = typename P::Index;
  using Columns = Lane<Index, P::chunk, 1, P::chunk, P::ragged>;
  using Moved = HistoryRow<P, Columns>;
  // Neighbouring threads take what is adjacent in memory.
  Index column = P::along_time ? threadIdx.y : threadIdx.x, columns = P::along_time ? blockDim.y : blockDim.x;
  Index down = P::along_time ? threadIdx.x : threadIdx.y, depth = P::along_time ? blockDim.x : blockDim.y;

  Index band = p.tiles.divide(Index(blockIdx.x)), tile = Index(blockIdx.x) - band * Index(p.tiles.value);
  Index sequence = p.bands_per_sequence.divide(band),
        first = (band - sequence * Index(p.bands_per_sequence.value)) * Index(p.height);
  Index end = lesser(first + Index(p.height), Index(p.history_length));
  Columns lane{(tile * columns + column) * P::chunk, Index(p.width)};
  Piece<Index> piece = p.pieces.whole(sequence);
  Past<P> past(p, sequence);
  if (past.is_padding) return;

  for (Index top = first; top < end; top += P::in_flight * depth) {
    Moved rows[P::in_flight];
    UNROLL for (int j = 0; j < P::in_flight; ++j) {
      Index n = top + j * depth + down;
      if (n < end && lane.has(0)) rows[j].fetch(p, piece, past, lane, Moved::in_order(p, piece, past, n));
    }
    if constexpr (P::may_be_in_place) block_barrier();
    UNROLL for (int j = 0; j < P::in_flight; ++j) {
      Index n = top + j * depth + down;
      if (n < end && lane.has(0)) rows[j].store(p, past, lane, Moved::in_order(p, piece, past, n));
    }
  }
}
