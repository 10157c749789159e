// How the convolution cuts its sequences into pieces: ranges of tokens of one length, counted from each sequence's
// start. `find` gives the piece with a number, and `whole` a sequence as one piece.
#pragma once
#include "common/bands.cuh"

// The sequence is x[batch, start:stop], and the piece x[batch, begin:end].
template <class Index> struct Piece {
  Index sequence, batch, start, stop, begin, end;
  bool is_padding;

  // Even an empty sequence has a first piece. No other piece touches the sequence's history.
  DEVICE bool is_first() const { return begin == start; }
};

// Sequences of equal length, one for each index of the batch axis.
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

// Sequences packed along time, as `cu_seqlens` gives them. Groups is a GroupBands over the tokens, which gives each
// sequence at least as many numbers as it has pieces. The spare numbers are empty pieces.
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
