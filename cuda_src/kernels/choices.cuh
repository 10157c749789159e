// What spread_rows and gather_rows share. A choice is one of the p.top_k experts that a token goes to, and has one row
// among that expert's.
#pragma once
#include "common/tile.cuh"

// P::in_flight of a token's choices, from `first` on, which are loaded together.
// With P::per_choice the array of tokens is [T, K, D], and each of its rows counts as a token with one choice.
template <class P> struct Choices {
  using Index = typename P::Index;
  using Math = typename P::Math;
  static constexpr int size = P::in_flight;

  Index row[size];  // -1 if it was dropped, is out of range, or does not exist
  Index expert[size];
  Math weight[size];

  static DEVICE Row<Index, 2> place(const P& p, Index token, Index choice) {
    if constexpr (P::per_choice) return p.outer.split(token);
    else return {token, choice};
  }

  static DEVICE auto where_token(const P& p, Index token) {
    if constexpr (P::per_choice) return p.outer.split(token);
    else return Row<Index>{token};
  }

  DEVICE Choices(const P& p, Index token, Index first) {
    decltype(p.row_of.load(place(p, token, first))) rows[size];
    decltype(p.probs.load(place(p, token, first))) probs[size];
    decltype(p.expert_ids.load(place(p, token, first))) ids[size];
    auto exists = [&](int i) { return token < Index(p.tokens) && first + i < Index(p.top_k); };
    UNROLL for (int i = 0; i < size; ++i) {
      if (!exists(i)) continue;
      rows[i] = p.row_of.load(place(p, token, first + i));
      probs[i] = p.probs.load(place(p, token, first + i));
      ids[i] = p.expert_ids.load(place(p, token, first + i));
    }
    UNROLL for (int i = 0; i < size; ++i) {
      i64 number = exists(i) ? rows[i].template get<i64>() : -1;
      if constexpr (P::has_bias) {
        i64 id = exists(i) ? ids[i].template get<i64>() : -1;
        if (id < 0 || id >= p.experts) number = -1;
        expert[i] = Index(id);
      }
      row[i] = number >= 0 && number < p.row_count ? Index(number) : -1;
      weight[i] = row[i] < 0 ? 0 : probs[i].template get<Math>();
    }
  }

  DEVICE Math weighed(int i, Math value) const { return P::has_probs ? weight[i] * value : value; }
};
