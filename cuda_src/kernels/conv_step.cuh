// The convolution for a decoding step: a few tokens after a short history. A thread takes a few channels of one
// sequence, and holds their history and tokens in registers. So all its loads are in flight together, and it can update
// the history in place.
#pragma once
#include "common/tile.cuh"
#include "kernels/conv_common.cuh"

// A Lane whose columns all lie within the row. Without bounds checks, all loads are issued before any is waited for.
template <class Index, int Size> struct WholeLane : Lane<Index, Size, 1, Size, false> {
  DEVICE bool has(int) const { return true; }
  DEVICE bool strip_is_whole() const { return true; }
  template <int N> DEVICE WholeLane<Index, N * Size> times() const { return {{N * this->first, N * this->width}}; }
};

// A history of Length entries. A Flat one is stored as [D, Length] without gaps, and moves as one long row.
template <int Length, bool Flat, class Array, class Columns, class Index> struct Entries {
  static constexpr int size = Columns::size;
  const Array& array;
  Columns lane;
  Index slot;

  template <class Math> DEVICE void load(Math (*values)[size]) const {
    if constexpr (Flat) {
      auto all = array.load(lane.template times<Length>(), Row<Index>{slot});
      UNROLL for (int i = 0; i < size * Length; ++i) values[i % Length][i / Length] = all.template get<Math>(i);
    } else {
      UNROLL for (int j = 0; j < Length; ++j) unpack(array.load(lane, Row<Index, 2>{slot, j}), values[j]);
    }
  }

  template <class Math> DEVICE void store(const Math (*values)[size]) const {
    if constexpr (Flat) {
      Math all[size * Length];
      UNROLL for (int i = 0; i < size * Length; ++i) all[i] = values[i % Length][i / Length];
      array.store(lane.template times<Length>(), Row<Index>{slot}, all);
    } else {
      UNROLL for (int j = 0; j < Length; ++j) array.store(lane, Row<Index, 2>{slot, j}, values[j]);
    }
  }
};

template <class P, class Columns, class Index> DEVICE void take_step(const P& p, const Columns& lane, Index sequence) {
  using Math = typename P::Math;
  using Old = Entries<P::length, P::history_is_flat, decltype(P::history), Columns, Index>;
  using New = Entries<P::length, P::history_out_is_flat, decltype(P::history_out), Columns, Index>;
  constexpr int size = Columns::size, taps = P::taps, length = P::length, tokens = P::tokens;

  Past<P> past(p, sequence);
  Math inputs[length + tokens][size] = {};  // the history, then x
  UNROLL for (int t = 0; t < tokens; ++t) unpack(p.x.load(lane, Row<Index, 2>{sequence, t}), inputs[length + t]);
  Filter<P, Columns> filter(p, lane);
  if (!past.is_padding && past.holds(-1)) {
    Old{p.history, lane, past.slot}.load(inputs);
    if constexpr (P::has_rewind) {
      KEEP_ROLLED for (Index dropped = past.kept; dropped < length; ++dropped)
        UNROLL for (int j = length - 1; j >= 0; --j)
          UNROLL for (int i = 0; i < size; ++i) inputs[j][i] = j ? inputs[j - (j > 0)][i] : 0;
    }
  }
  if (!past.is_padding) New{p.history_out, lane, past.slot}.store(inputs + tokens);

  UNROLL for (int t = 0; t < tokens; ++t) {
    Math y[size];
    UNROLL for (int i = 0; i < size; ++i) {
      Math z = filter.bias[i];
      UNROLL for (int k = 0; k < taps; ++k) z += filter.weight[k][i] * inputs[length + t - taps + 1 + k][i];
      Math value = p.function(z).value;  // outside the choice, which would become a branch for each channel
      y[i] = past.is_padding ? 0 : value;
    }
    p.y.store(lane, Row<Index, 2>{sequence, t}, y);
  }
}

template <class P> DEVICE void conv_step(const P& p) {
  using Index = typename P::Index;
  Tile<P> tile(p);
  Index sequence = tile.band.begin + Index(threadIdx.y);
  if (sequence >= tile.band.end || !tile.lane.has(0)) return;
  if constexpr (P::ragged || P::chunks > 1) take_step(p, tile.lane, sequence);
  else take_step(p, WholeLane<Index, P::chunk>{{tile.lane.first, tile.lane.width}}, sequence);
}
