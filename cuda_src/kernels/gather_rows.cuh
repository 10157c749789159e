// by_token[t] = sum over k, in order, of probs[t, k] by_row[row_of[t, k]]. This is combine, and permute's backward.
// With a bias, each row first has row_scale times its expert's bias added. A thread takes some columns of one token,
// and goes through its choices, P::in_flight at a time.
#pragma once
#include "kernels/choices.cuh"

template <class P> DEVICE void gather_rows(const P& p) {
  using Index = typename P::Index;
  using Math = typename P::Math;
  constexpr int size = Tile<P>::size;
  Tile<P> tile(p);
  Index token = tile.band.begin + Index(threadIdx.y);
  if (token >= Index(p.tokens)) return;

  Math sums[size] = {};
  for (Index first = 0; first < Index(p.top_k); first += P::in_flight) {
    Choices<P> choices(p, token, first);
    decltype(p.by_row.load(tile.lane, Row<Index>{})) loaded[P::in_flight];
    decltype(p.bias.load(tile.lane, Row<Index>{})) bias[P::in_flight];
    decltype(p.row_scale.load(Row<Index>{})) scale[P::in_flight];
    UNROLL for (int k = 0; k < P::in_flight; ++k) {
      if (choices.row[k] < 0) continue;
      loaded[k] = p.by_row.load(tile.lane, Row<Index>{choices.row[k]});
      if constexpr (P::has_bias) bias[k] = p.bias.load(tile.lane, Row<Index>{choices.expert[k]});
      scale[k] = p.row_scale.load(Row<Index>{choices.row[k]});
    }
    UNROLL for (int k = 0; k < P::in_flight; ++k) {
      if (choices.row[k] < 0) continue;
      UNROLL for (int i = 0; i < size; ++i) {
        Math value = loaded[k].template get<Math>(i);
        if constexpr (P::has_bias)
          value += (P::has_row_scale ? scale[k].template get<Math>() : 1) * bias[k].template get<Math>(i);
        sums[i] += choices.weighed(k, value);
      }
    }
  }
  p.by_token.store(tile.lane, Choices<P>::where_token(p, token), sums);
}
