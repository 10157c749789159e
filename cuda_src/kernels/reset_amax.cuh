// One thread sets a tensor's amax to 0, which the launches that follow raise atomically. It also stores the scale that
// goes with that, in case they have no row to store it from.
#pragma once
#include "common/store.cuh"

template <class P> DEVICE void reset_amax(const P& p) {
  constexpr Row<i32> only = {};
  p.store.tensor.amax.store(only, 0.0f);
  p.store.tensor.result.store(only, p.store.tensor_scale({0, p.store.tensor.given.load(only)}).value);
}
