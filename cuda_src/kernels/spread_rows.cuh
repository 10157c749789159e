// by_row[row_of[t, k]] = probs[t, k] by_token[t], and 0 in rows without a choice. This is permute, and combine's
// backward, where dprobs[t, k] is the dot product of by_token[t] and that row of `saved`. With a store in place of
// by_row, the rows are quantised. A thread takes some columns of one token, and writes them to each of its rows.
#pragma once
#include "common/store.cuh"
#include "kernels/choices.cuh"

template <class P> DEVICE void spread_rows(const P& p) {
  using Index = typename P::Index;
  using Math = typename P::Math;
  constexpr int size = Tile<P>::size, in_flight = P::in_flight;
  Tile<P> tile(p);
  Index token = tile.band.begin + Index(threadIdx.y), top_k = greater(Index(p.top_k), Index(1));

  for (Index first = 0; first < top_k; first += in_flight) {
    auto lane = tile.lane;
    decltype(p.by_token.load(lane, Choices<P>::where_token(p, token))) own;
    auto load_own = [&] {
      if (token < Index(p.tokens)) own = p.by_token.load(lane, Choices<P>::where_token(p, token));
    };
    load_own();

    // Rows without a choice must be zeroed by someone. So token t also checks the top_k rows from t * top_k on.
    Index first_row = token * top_k + first;
    auto is_dealt = [&](int k) { return P::has_choice_of && first + k < top_k && first_row + k < Index(p.row_count); };
    decltype(p.choice_of.load(Row<Index>{})) choice_of[in_flight];
    UNROLL for (int k = 0; k < in_flight; ++k)
      if (is_dealt(k)) choice_of[k] = p.choice_of.load(Row<Index>{first_row + k});
    Choices<P> choices(p, token, first);

    u32 amax = 0;  // a token's rows are copies of it, so they share this
    if constexpr (P::has_store) {
      Math values[size];
      UNROLL for (int i = 0; i < size; ++i) values[i] = own.template get<Math>(i);
      amax = shared_amax<P>(p.store, amax_of(lane, values));
    }
    auto put = [&](Index row, const Math* values, [[maybe_unused]] bool is_live) {
      if constexpr (P::has_store)
        p.store.put(lane, row, values, is_live ? amax : 0, p.store.fetch(lane, row, true), is_live);
      else p.by_row.store(lane, Row<Index>{row}, values);
    };

    Math products[in_flight] = {};
    for (;;) {  // for dprobs, one block goes along the whole row
      decltype(p.saved.load(lane, Row<Index>{})) saved[in_flight];
      UNROLL for (int k = 0; k < in_flight; ++k)
        if (choices.row[k] >= 0) saved[k] = p.saved.load(lane, Row<Index>{choices.row[k]});
      UNROLL for (int k = 0; k < in_flight; ++k) {
        Math values[size] = {};
        if (is_dealt(k) && choice_of[k].template get<i64>() < 0) put(first_row + k, values, false);
        if (choices.row[k] < 0) continue;
        UNROLL for (int i = 0; i < size; ++i) {
          Math value = own.template get<Math>(i);
          values[i] = choices.weighed(k, value);
          if (P::has_dprobs && lane.has(i)) products[k] += value * saved[k].template get<Math>(i);
        }
        put(choices.row[k], values, true);
      }
      lane.first += Index(blockDim.x) * size;
      if (!P::has_dprobs || lane.first >= lane.width) break;
      load_own();
    }

    if constexpr (P::has_dprobs) {
      UNROLL for (int k = 0; k < in_flight; ++k) {
        Math product = reduce_row<P>(products[k]);
        if (threadIdx.x == 0 && token < Index(p.tokens) && first + k < Index(p.top_k))
          p.dprobs.store(Row<Index, 2>{token, first + k}, product);
      }
    }
  }
}
