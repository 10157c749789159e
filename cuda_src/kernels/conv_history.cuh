// The new history, or the old one's gradient, where it is too long for the convolution's own threads.
//
// A block takes a few columns of one sequence, and walks along a span of its rows. The span is the whole history if
// that may be updated in place: the block reads a stretch of rows before it writes any, and no other block has them.
#pragma once
#include "kernels/conv_parts.cuh"

template <class P> DEVICE void conv_history(const P& p) {
  using Index = typename P::Index;
  using Columns = Lane<Index, P::chunk, 1, P::chunk, P::ragged>;
  using Mover = HistoryRow<P, Columns>;
  // Neighbouring threads take what is adjacent in memory.
  Index column = P::along_time ? threadIdx.y : threadIdx.x, columns = P::along_time ? blockDim.y : blockDim.x;
  Index down = P::along_time ? threadIdx.x : threadIdx.y, depth = P::along_time ? blockDim.x : blockDim.y;

  Index span = p.tiles.divide(Index(blockIdx.x)), tile = Index(blockIdx.x) - span * Index(p.tiles.value);
  Index sequence = p.spans.divide(span), first = (span - sequence * Index(p.spans.value)) * Index(p.span_rows);
  Index end = lesser(first + Index(p.span_rows), Index(p.history_length));
  Columns lane{(tile * columns + column) * P::chunk, Index(p.width)};
  Piece<Index> piece = p.pieces.whole(sequence);
  Past<P> past(p, sequence);
  if (past.is_padding) return;

  for (Index top = first; top < end; top += P::batch * depth) {
    Mover rows[P::batch];
    UNROLL for (int j = 0; j < P::batch; ++j) {
      Index turn = top + j * depth + down;
      if (turn < end && lane.has(0)) rows[j].fetch(p, piece, past, lane, Mover::in_order(p, piece, past, turn));
    }
    if constexpr (P::may_be_in_place) block_barrier();
    UNROLL for (int j = 0; j < P::batch; ++j) {
      Index turn = top + j * depth + down;
      if (turn < end && lane.has(0)) rows[j].store(p, past, lane, Mover::in_order(p, piece, past, turn));
    }
  }
}
