// What the convolution's kernels share: a thread's weights, and a sequence's history.
#pragma once
#include "kernels/conv_pieces.cuh"

template <int Size, class Values, class Math> DEVICE void unpack(const Values& loaded, Math (&values)[Size]) {
  UNROLL for (int i = 0; i < Size; ++i) values[i] = loaded.template get<Math>(i);
}

// The weights and the bias of a thread's channels.
template <class P, class Columns> struct Filter {
  using Index = typename P::Index;
  using Math = typename P::Math;
  static constexpr int size = Columns::size, taps = P::taps;

  Math weight[taps][size], bias[size];

  DEVICE Filter(const P& p, const Columns& lane) {
    if constexpr (P::weight_is_dense) {
      auto all = p.weight.load(lane.template times<taps>(), Row<Index>{});
      UNROLL for (int i = 0; i < size * taps; ++i) weight[i % taps][i / taps] = all.template get<Math>(i);
    } else {
      UNROLL for (int k = 0; k < taps; ++k) unpack(p.weight.load(lane, Row<Index>{k}), weight[k]);
    }
    unpack(p.bias.load(lane, Row<Index>{}), bias);
  }
};

// Where a sequence's history is, and how much of it counts after `rewind` and `has_history`, which is p.remembers.
// Whatever those arrays and `slots` hold, no access leaves the history.
// `back` is a time before the sequence's start: -1 is the newest entry that counts.
template <class P> struct Past {
  using Index = typename P::Index;
  static constexpr bool may_drop = P::has_rewind || P::has_remembers;

  Index slot, kept;         // the first `kept` entries count, and zeros come before them
  bool is_padding = false;  // its slot is outside the pool

  DEVICE Past(const P& p, Index sequence) : slot(sequence), kept(Index(p.history_length)) {
    auto given_slot = p.slots.load(Row<Index>{sequence});
    auto rewind = p.rewind.load(Row<Index>{sequence});
    auto remembers = p.remembers.load(Row<Index>{sequence});
    if constexpr (P::has_slots) {
      is_padding = u64(given_slot.template get<i64>()) >= u64(p.pool_size);
      slot = Index(given_slot.template get<i64>());
    }
    if constexpr (P::has_rewind) kept -= Index(lesser(greater(rewind.template get<i64>(), 0ll), p.history_length));
    if (P::has_remembers && !remembers.template get<bool>()) kept = 0;
  }

  DEVICE bool holds(Index back) const { return !may_drop || kept + back >= 0; }
  DEVICE Row<Index, 2> at(Index back) const { return {slot, kept + back}; }
};

// Copies one row of the new history from x or the old history. In backward, it copies one row of the history's gradient
// from `dhistory_out`, but for the rows that a tap reaches: the convolution itself stores those.
template <class P, class Columns> struct HistoryRow {
  using Index = typename P::Index;
  using Math = typename P::Math;
  using Where = Row<Index, 2>;

  decltype(P::x.load(Columns(), Where())) token = {};
  decltype(P::history.load(Columns(), Where())) old = {};
  decltype(P::dhistory_out.load(Columns(), Where())) gradient = {};
  bool is_token = false;

  // The nth row to copy. The new history may be the old one, and `rewind` can shift its rows to later places. They are
  // then copied last to first, so that none is overwritten before it is read.
  static DEVICE Index in_order(const P& p, const Piece<Index>& piece, const Past<P>& past, Index n) {
    Index length = Index(p.history_length);
    return Past<P>::may_drop && piece.stop - piece.start < length - past.kept ? length - 1 - n : n;
  }

  DEVICE void fetch(const P& p, const Piece<Index>& piece, const Past<P>& past, const Columns& lane, Index row) {
    Index length = Index(p.history_length), tokens = piece.stop - piece.start;
    if constexpr (P::has_history_out) {
      Index back = tokens - length + row;
      is_token = back >= 0;
      if (is_token) token = p.x.load(lane, Where{piece.batch, piece.start + back});
      else if (past.holds(back)) old = p.history.load(lane, past.at(back));
    } else {
      Index moved_to = row - past.kept + length - tokens;
      if (row < past.kept && moved_to >= 0) gradient = p.dhistory_out.load(lane, Where{past.slot, moved_to});
    }
  }

  DEVICE void store(const P& p, const Past<P>& past, const Columns& lane, Index row) const {
    Math values[Columns::size];
    if constexpr (P::has_history_out) {
      if (is_token) unpack(token, values);
      else unpack(old, values);
      p.history_out.store(lane, Where{past.slot, row}, values);
    } else if (row >= past.kept || row < past.kept - (P::taps - 1)) {
      unpack(gradient, values);
      p.dhistory.store(lane, Where{past.slot, row}, values);
    }
  }
};

// Whether a token contributes to an output. With `sequence_ids`, both must belong to the same sequence.
template <class P, class Id> DEVICE bool tap_counts(Id of_token, Id of_output) {
  return !P::has_ids || (of_token == of_output && of_output >= 0);
}
