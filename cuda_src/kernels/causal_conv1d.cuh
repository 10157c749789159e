// The convolution y[t] = f(z[t]) with z[t] = bias + sum over i of weight[i] x[t - K + 1 + i], and with a dy its
// gradients. The tile's rows are pieces of sequences, and its columns are channels. A thread walks along one piece with
// a few channels, and keeps their weights and their last K values of x in registers.
//
// Backward also keeps the last K values of dz, since dx[t - K + 1] = sum over i of weight[i] dz[t - i]. So it must walk
// K - 1 tokens past the piece's end. It, and not the next piece, stores y and adds to the sums for those tokens.
#pragma once
#include "common/reduce.cuh"
#include "common/tile.cuh"
#include "kernels/conv_common.cuh"

template <class P> struct Convolution {
  using Index = typename P::Index;
  using Math = typename P::Math;
  using Columns = typename Tile<P>::Columns;
  using Id = typename P::Id;
  using Where = Row<Index, 2>;
  static constexpr int size = Tile<P>::size, taps = P::taps, in_flight = P::in_flight;
  static constexpr int overrun = P::has_dx || P::has_dhistory ? taps - 1 : 0;

  const P& p;
  Columns lane;
  Filter<P, Columns> filter;
  Math x[taps][size], dz[taps][size];  // of the last K tokens, the newest last
  Id ids[taps];
  Math weight_sums[size * taps] = {}, bias_sums[size] = {};

  DEVICE Convolution(const P& p, const Tile<P>& tile) : p(p), lane(tile.lane), filter(p, tile.lane) {}

  // The thread's channels of the arrays that are shaped like x, at one index of the batch axis. Their rows are tokens.
  struct Arrays {
    Columns lane;
    decltype(P::x.from(0, 0)) x;
    decltype(P::dy.from(0, 0)) dy;
    decltype(P::y.from(0, 0)) y;
    decltype(P::dx.from(0, 0)) dx;
    const decltype(P::ids)& ids;
    Index batch;

    DEVICE Arrays(const P& p, const Columns& all, Index batch)
        : lane{0, all.width - all.first}, x(p.x.from(batch, all.first)), dy(p.dy.from(batch, all.first)),
          y(p.y.from(batch, all.first)), dx(p.dx.from(batch, all.first)), ids(p.ids), batch(batch) {}
  };

  struct Token {
    decltype(P::x.load(lane, Where())) x;
    decltype(P::dy.load(lane, Where())) dy;
    decltype(P::ids.load(Where())) id;

    DEVICE void fetch(const Arrays& arrays, Index t, Index end) {
      if (t >= end) return;
      x = arrays.x.load(arrays.lane, Row<Index>{t});
      dy = arrays.dy.load(arrays.lane, Row<Index>{t});
      id = arrays.ids.load(Where{arrays.batch, t});
    }
  };

  static DEVICE void slide(Math (&rows)[taps][size]) {
    UNROLL for (int k = 0; k + 1 < taps; ++k)
      UNROLL for (int i = 0; i < size; ++i) rows[k][i] = rows[k + 1][i];
  }

  // Moves on to token t, which may be past the sequence's end. If it `is_owned`, stores its y and adds to the sums.
  DEVICE void step(const Arrays& arrays, Index t, const Token& token, bool exists, bool is_owned) {
    slide(x);
    slide(dz);
    unpack(token.x, x[taps - 1]);
    UNROLL for (int k = 0; k + 1 < taps; ++k) ids[k] = ids[k + 1];
    ids[taps - 1] = token.id.template get<Id>();
    bool is_live = ids[taps - 1] >= 0;
    Math y[size], seen[taps][size];
    UNROLL for (int i = 0; i < size; ++i) {
      Math z = filter.bias[i];
      UNROLL for (int k = 0; k < taps; ++k) {
        seen[k][i] = tap_counts<P>(ids[k], ids[taps - 1]) ? x[k][i] : 0;
        z += filter.weight[k][i] * seen[k][i];
      }
      Curve<Math> f = p.function(z);
      y[i] = is_live ? f.value : 0;
      dz[taps - 1][i] = exists && is_live ? f.slope * token.dy.template get<Math>(i) : 0;
    }
    if (!exists || !is_owned) return;
    arrays.y.store(arrays.lane, Row<Index>{t}, y);
    UNROLL for (int i = 0; i < size; ++i) {
      bias_sums[i] += dz[taps - 1][i];
      UNROLL for (int k = 0; k < taps; ++k) weight_sums[i * taps + k] += dz[taps - 1][i] * seen[k][i];
    }
  }

  // Stores the gradient of the oldest x that is kept, whose time is t. If that x is also in the new history, the
  // gradient includes the term from there.
  template <class Array, class R> DEVICE void store_gradient(const Array& array, const Columns& columns, R row,
                                                             const Piece<Index>& piece, Index t) const {
    Math dx[size] = {};
    if constexpr (P::has_dhistory_out) {
      Index moved_to = t - piece.stop + Index(p.history_length);
      if (moved_to >= 0) unpack(p.dhistory_out.load(lane, Where{piece.sequence, moved_to}), dx);
    }
    UNROLL for (int k = 0; k < taps; ++k)
      UNROLL for (int i = 0; i < size; ++i)
        if (tap_counts<P>(ids[0], ids[taps - 1 - k])) dx[i] += filter.weight[k][i] * dz[taps - 1 - k][i];
    array.store(columns, row, dx);
  }

  // Writes a short new history, or the old one's gradient. A long one is left to conv_history.
  DEVICE void finish_history(const Piece<Index>& piece, const Past<P>& past) const {
    for (Index n = 0; n < Index(p.history_length); ++n) {
      HistoryRow<P, Columns> moved;
      Index row = moved.in_order(p, piece, past, n);
      moved.fetch(p, piece, past, lane, row);
      moved.store(p, past, lane, row);
    }
  }

  // Fills `x` with the K - 1 rows of `array` before `next`, and issues all their loads before it waits for one.
  // With MayLack, some may lie before the array's first row, and are zeros.
  template <bool MayLack, class Array> DEVICE void load_earlier(const Array& array, Where next) {
    decltype(array.load(lane, next)) rows[taps];
    UNROLL for (int k = 1; k < taps; ++k) {
      Index row = next.at[1] - taps + k;
      if (MayLack && row < 0) rows[k] = {};
      else rows[k] = array.load(lane, Where{next.at[0], row});
    }
    UNROLL for (int k = 1; k < taps; ++k) {
      unpack(rows[k], x[k]);
      unpack(Absent::Zero(), dz[k]);
    }
  }

  DEVICE void run(const Piece<Index>& piece) {
    if (!piece.is_padding) {
      if (piece.begin >= piece.end && !piece.is_first()) return;
      Past<P> past(p, piece.sequence);
      if (!past.is_padding) return walk(piece, past);
    }
    Math zeros[size] = {};
    for (Index t = piece.begin; t < piece.end; ++t) {
      p.y.store(lane, Where{piece.batch, t}, zeros);
      p.dx.store(lane, Where{piece.batch, t}, zeros);
    }
  }

  DEVICE void walk(const Piece<Index>& piece, const Past<P>& past) {
    Arrays arrays(p, lane, piece.batch);
    Index t = piece.begin + overrun, last = piece.end + overrun, loads_end = lesser(last, piece.stop);
    Token first[taps], next[in_flight];
    UNROLL for (int j = 0; j < overrun; ++j) first[j].fetch(arrays, piece.begin + j, loads_end);
    UNROLL for (int j = 0; j < in_flight; ++j) next[j].fetch(arrays, t + j, loads_end);
    UNROLL for (int k = 1; k < taps; ++k)
      ids[k] = piece.is_first() ? -1 : p.ids.load(Where{piece.batch, piece.begin - taps + k}).template get<Id>();
    if (piece.is_first()) load_earlier<Past<P>::may_drop>(p.history, past.at(0));
    else load_earlier<false>(p.x, Where{piece.batch, piece.begin});

    UNROLL for (int j = 0; j < overrun; ++j) {
      step(arrays, piece.begin + j, first[j], piece.begin + j < piece.stop, piece.is_first());
      if (P::has_dhistory && piece.is_first() && past.holds(j - overrun))
        store_gradient(p.dhistory, lane, past.at(j - overrun), piece, piece.start + j - overrun);
    }
    for (; t + in_flight <= loads_end; t += in_flight) {  // most tokens, without bounds checks
      Token current[in_flight];
      UNROLL for (int j = 0; j < in_flight; ++j) {
        current[j] = next[j];
        next[j].fetch(arrays, t + in_flight + j, loads_end);
      }
      UNROLL for (int j = 0; j < in_flight; ++j) {
        step(arrays, t + j, current[j], true, true);
        store_dx(arrays, piece, t + j - overrun);
      }
    }
    KEEP_ROLLED for (; t < last; ++t) {
      step(arrays, t, next[0], t < piece.stop, true);
      store_dx(arrays, piece, t - overrun);
      UNROLL for (int j = 0; j + 1 < in_flight; ++j) next[j] = next[j + 1];
    }
    if (P::finishes_history && piece.is_first()) finish_history(piece, past);
  }

  DEVICE void store_dx(const Arrays& arrays, const Piece<Index>& piece, Index t) const {
    if constexpr (P::has_dx) store_gradient(arrays.dx, arrays.lane, Row<Index>{t}, piece, t);
  }
};

template <class P> DEVICE void causal_conv1d(const P& p) {
  using Index = typename P::Index;
  Tile<P> tile(p);
  Convolution<P> work(p, tile);
  Index end = lesser(tile.band.begin + Index(p.bands.height), Index(p.piece_count));
  if (tile.lane.has(0)) {
    for (Index number = tile.band.begin + Index(threadIdx.y); number < end; number += Index(blockDim.y))
      work.run(p.pieces.find(number));
  }
  store_column_sums(p.dweight_of_band, tile.lane.template times<P::taps>(), tile.band_number, work.weight_sums);
  store_column_sums(p.dbias_of_band, tile.lane, tile.band_number, work.bias_sums);
}
