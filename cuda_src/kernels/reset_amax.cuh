// Leaves the amax and the scale of a tensor with no live row, for quantize_tensor to improve on.
#pragma once
#include "common/scales.cuh"

template <class P> DEVICE void reset_amax(const P& p) {
  constexpr Row<i32> only = {};
  float scale = scale_for<typename P::Code, P::pow2>(0, p.amax_floor).value;
  if constexpr (P::has_given_scale) scale = p.given_scale.load(only).template get<float>();
  p.amax.store(only, 0.0f);
  p.tensor_scale.store(only, scale);
}
