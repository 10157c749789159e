// Leaves the amax and the scale of a tensor with no live row, for the launches that follow to improve on.
#pragma once
#include "common/store.cuh"

template <class P> DEVICE void reset_amax(const P& p) {
  constexpr Row<i32> only = {};
  p.store.tensor.amax.store(only, 0.0f);
  p.store.tensor.result.store(only, p.store.tensor_scale({0, p.store.tensor.given.load(only)}).value);
}
