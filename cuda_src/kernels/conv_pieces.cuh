// How the convolution's tokens are dealt out: in pieces of one sequence each, counted from the sequence's start.
#pragma once
#include "common/bands.cuh"

// Times index axis 1 of x, at `batch`. The sequence runs from `start` to `stop`, the piece from `begin` to `end`.
template <class Index> struct Piece {
  Index sequence, batch, start, stop, begin, end;
  bool is_padding;

  // Every sequence has a first piece, an empty one too. No other piece touches its history.
  DEVICE bool is_first() const { return begin == start; }
};

struct BatchPieces {
  i64 length, tokens;
  Divisor pieces_per_sequence;

  template <class Index> DEVICE Piece<Index> find(Index number) const {
    Index sequence = pieces_per_sequence.divide(number), stop = Index(tokens);
    Index begin = (number - sequence * Index(pieces_per_sequence.value)) * Index(length);
    return {sequence, sequence, 0, stop, begin, lesser(begin + Index(length), stop), false};
  }

  template <class Index> DEVICE Piece<Index> whole(Index sequence) const {
    return {sequence, sequence, 0, Index(tokens), 0, Index(tokens), false};
  }
};

// Groups is a GroupBands, whose numbering has room for each sequence's pieces.
template <class Groups> struct PackedPieces {
  Groups groups;
  i64 tokens;

  template <class Index> DEVICE Piece<Index> find(Index number) const {
    Index sequence = groups.find(number, Index(tokens)).expert;
    bool is_padding = sequence == Index(groups.experts);
    Index start = groups.offset(sequence), stop = is_padding ? Index(tokens) : groups.offset(sequence + 1);
    Index begin = start + ((number - groups.first_band(sequence)) << groups.log2_height);
    return {sequence, 0, start, stop, begin, lesser(begin + (Index(1) << groups.log2_height), stop), is_padding};
  }

  template <class Index> DEVICE Piece<Index> whole(Index sequence) const {
    Index start = groups.offset(sequence), stop = groups.offset(sequence + 1);
    return {sequence, 0, start, stop, start, stop, false};
  }
};
