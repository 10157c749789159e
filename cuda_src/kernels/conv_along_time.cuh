// The convolution of causal_conv1d.cuh and its gradients, where some array has time adjacent in memory. A thread takes
// a patch: a run of P::run adjacent tokens in each of a few channels. P::lanes adjacent threads, and then threadIdx.y,
// follow each other in time, and a block goes through one band of pieces.
//
// A thread loads the K - 1 tokens before its run for itself, mostly from the cache, and backward also computes dz for
// the K - 1 tokens after it. So threads share nothing but the final sums.
#pragma once
#include "common/reduce.cuh"
#include "kernels/conv_common.cuh"
#include "kernels/conv_patches.cuh"

template <class P> struct AlongTime {
  using Index = typename P::Index;
  using Math = typename P::Math;
  using Id = typename P::Id;
  using Tokens = Extent<Index, P::ragged>;
  static constexpr int channels = P::channels, run = P::run, taps = P::taps, reach = taps - 1;
  static constexpr int halo = P::halo;  // tokens loaded beside a run: the reach, rounded up to a power of two
  static constexpr int ahead = P::stores_dx || P::has_dhistory ? reach : 0, inputs = reach + run + ahead;
  using Columns = Lane<Index, channels, 1, channels, false>;
  using Channel = Lane<Index, 1, 1, 1, false>;

  const P& p;
  Columns lane;
  Filter<P, Columns> filter;
  Math weight_sums[channels * taps] = {}, bias_sums[channels] = {};

  DEVICE AlongTime(const P& p, const Columns& lane) : p(p), lane(lane), filter(p, lane) {}

  // The thread's channels of one sequence.
  struct Sequence {
    Tokens tokens;
    Index batch;
    Past<P> past;
    decltype(P::x) x;
    decltype(P::dy) dy;
  };

  // The loads for one run.
  struct Run {
    decltype(P::x.template load<channels, halo>(Index(), Tokens())) x_before, x_after;
    decltype(P::x.template load<channels, run>(Index(), Tokens())) x;
    decltype(P::dy.template load<channels, run>(Index(), Tokens())) dy;
    decltype(P::dy.template load<channels, halo>(Index(), Tokens())) dy_after;

    DEVICE void fetch(const Sequence& s, Index t) {
      x = s.x.template load<channels, run>(t, s.tokens);
      dy = s.dy.template load<channels, run>(t, s.tokens);
      if constexpr (reach > 0) x_before = s.x.template load<channels, halo>(t - halo, s.tokens);
      if constexpr (ahead > 0) {
        x_after = s.x.template load<channels, halo>(t + run, s.tokens);
        dy_after = s.dy.template load<channels, halo>(t + run, s.tokens);
      }
    }

    // i counts from the run's first token.
    DEVICE Math x_at(int c, int i) const {
      if (i < 0) return x_before.template get<Math>(c, halo + i);
      return i < run ? x.template get<Math>(c, i) : x_after.template get<Math>(c, i - run);
    }

    DEVICE Math dy_at(int c, int i) const {
      return i < run ? dy.template get<Math>(c, i) : dy_after.template get<Math>(c, i - run);
    }
  };

  DEVICE Channel channel(int c) const { return {lane.first + c, lane.first + c + 1}; }

  // Whether time t lies in the part of the history that the taps reach.
  static DEVICE bool is_in_history(const Sequence& s, Index t) {
    return t < s.tokens.start && t >= s.tokens.start - reach && s.past.holds(t - s.tokens.start);
  }

  // Adds the new history's gradient to dx where the run's tokens are in it. Times before the sequence's start belong to
  // the old history, and their dx goes to its gradient.
  DEVICE void join_histories(const Sequence& s, Index t, int c, Math (&dx)[run]) const {
    Index row = t - s.tokens.stop + Index(p.history_length);
    if (P::has_dhistory_out && row + run > 0) {
      UNROLL for (int i = 0; i < run; ++i)
        if (row + i >= 0 && t + i < s.tokens.stop)
          dx[i] += p.dhistory_out.load(channel(c), Row<Index, 2>{s.past.slot, row + i}).template get<Math>(0);
    }
    if (P::has_dhistory && t < s.tokens.start) {
      UNROLL for (int i = 0; i < run; ++i)
        if (is_in_history(s, t + i)) p.dhistory.store(channel(c), s.past.at(t + i - s.tokens.start), dx + i);
    }
  }

  DEVICE void compute(const Sequence& s, Index t, const Run& loaded, Math (&y)[channels][run],
                      Math (&dx)[channels][run]) {
    Id ids[inputs] = {};
    if constexpr (P::has_ids) {
      UNROLL for (int j = 0; j < inputs; ++j) {
        Index time = t - reach + j;
        ids[j] = s.tokens.has(time) ? p.ids.load(Row<Index, 2>{s.batch, time}).template get<Id>() : -1;
      }
    }
    UNROLL for (int c = 0; c < channels; ++c) {
      Math x[inputs], dz[run + ahead];
      UNROLL for (int j = 0; j < inputs; ++j) x[j] = loaded.x_at(c, j - reach);
      if (P::has_history && t - reach < s.tokens.start) {
        UNROLL for (int j = 0; j < inputs; ++j)
          if (is_in_history(s, t - reach + j))
            x[j] = p.history.load(channel(c), s.past.at(t - reach + j - s.tokens.start)).template get<Math>(0);
      }
      UNROLL for (int i = 0; i < run + ahead; ++i) {
        bool exists = i < run ? (!P::ragged && !P::has_dhistory) || s.tokens.has(t, i) : s.tokens.has(t + run, i - run);
        exists = exists && ids[reach + i] >= 0;
        Math seen[taps], z = filter.bias[c];
        UNROLL for (int k = 0; k < taps; ++k) {
          seen[k] = tap_counts<P>(ids[i + k], ids[reach + i]) ? x[i + k] : 0;
          z += filter.weight[k][c] * seen[k];
        }
        Curve<Math> f = p.function(z);
        dz[i] = exists ? f.slope * loaded.dy_at(c, i) : 0;
        if (i >= run) continue;
        y[c][i] = ids[reach + i] >= 0 ? f.value : 0;
        if (exists) {
          bias_sums[c] += dz[i];
          UNROLL for (int k = 0; k < taps; ++k) weight_sums[c * taps + k] += dz[i] * seen[k];
        }
      }
      if constexpr (P::stores_dx || P::has_dhistory) {
        UNROLL for (int i = 0; i < run; ++i) {
          dx[c][i] = 0;
          UNROLL for (int k = 0; k < taps; ++k)
            if (tap_counts<P>(ids[reach + i], ids[2 * reach + i - k]))
              dx[c][i] += filter.weight[k][c] * dz[i + reach - k];
        }
        join_histories(s, t, c, dx[c]);
      }
    }
  }

  // Computes this thread's runs of a piece. It is number `place` of the `places` threads that lie along time.
  DEVICE void take(const Piece<Index>& piece, int place, int places) {
    if (piece.begin >= piece.end && (piece.is_padding || !piece.is_first())) return;
    auto y = p.y.from(piece.batch, lane.first);
    auto dx = p.dx.from(piece.batch, lane.first);
    Tokens tokens{piece.start, piece.stop};
    // Each border between pieces moves back a little, so that runs start at aligned addresses.
    Index shift = P::ragged ? p.phase.of(piece.batch, lane.first, piece.begin) % run : 0;
    Index t = piece.begin - shift + place * run, step = places * run;
    Index end = piece.end == piece.stop ? piece.stop : piece.end - shift;

    if (!piece.is_padding) {
      Past<P> past(p, piece.sequence);
      Sequence s{tokens, piece.batch, past, p.x.from(piece.batch, lane.first), p.dy.from(piece.batch, lane.first)};
      if (P::has_dhistory && piece.is_first()) t -= run;
      KEEP_ROLLED for (; t < end && !past.is_padding; t += P::in_flight * step) {
        Run runs[P::in_flight];
        UNROLL for (int j = 0; j < P::in_flight; ++j) runs[j].fetch(s, t + j * step);
        UNROLL for (int j = 0; j < P::in_flight; ++j) {
          if (t + j * step >= end) break;
          Math values[channels][run], gradients[channels][run];
          compute(s, t + j * step, runs[j], values, gradients);
          y.store(t + j * step, tokens, values);
          dx.store(t + j * step, tokens, gradients);
        }
      }
      if (!past.is_padding) return;
    }
    Math zeros[channels][run] = {};
    KEEP_ROLLED for (; t < end; t += step) {
      y.store(t, tokens, zeros);
      dx.store(t, tokens, zeros);
    }
  }
};

// By how many elements a token lies past an aligned address. Only the low bits of the result count.
// The plan passes zeros unless all arrays with time adjacent agree on it.
struct Phase {
  i64 first, per_batch, per_channel;

  DEVICE u32 of(u32 batch, u32 channel, u32 t) const {
    return u32(first) + batch * u32(per_batch) + channel * u32(per_channel) + t;
  }
};

template <class P> DEVICE void conv_along_time(const P& p) {
  using Index = typename P::Index;
  using Work = AlongTime<P>;
  Index band = p.tiles.divide(Index(blockIdx.x)), tile = Index(blockIdx.x) - band * Index(p.tiles.value);
  Index thread = tile * Index(blockDim.x / P::lanes) + Index(threadIdx.x / P::lanes);
  typename Work::Columns lane{thread * P::channels, Index(p.width)};
  int in_warp = threadIdx.x % P::lanes;

  Work work(p, lane);
  if (lane.has(0)) {
    Index end = lesser((band + 1) * Index(p.height), Index(p.piece_count));
    KEEP_ROLLED for (Index number = band * Index(p.height); number < end; ++number)
      work.take(p.pieces.find(number), threadIdx.y * P::lanes + in_warp, blockDim.y * P::lanes);
  }
  if constexpr (P::has_dweight_of_band)
    UNROLL for (auto& sum : work.weight_sums) sum = reduce_lanes<P::lanes>(sum);
  if constexpr (P::has_dbias_of_band)
    UNROLL for (auto& sum : work.bias_sums) sum = reduce_lanes<P::lanes>(sum);
  if (in_warp) lane.width = 0;  // so that only the first of the P::lanes threads stores
  store_column_sums(p.dweight_of_band, lane.template times<P::taps>(), band, work.weight_sums);
  store_column_sums(p.dbias_of_band, lane, band, work.bias_sums);
}
