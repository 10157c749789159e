#pragma once
#include "common/math.cuh"

// f = Phi((a - mean) / deviation), with Hugging Face's six digits of each
template <class T> struct Laplace {
  DEVICE Curve<T> operator()(T a) const {
    constexpr T mean = 0.707107, steepness = 1 / 0.282095;
    Curve<T> cdf = normal_cdf((a - mean) * steepness);
    return {cdf.value, cdf.slope * steepness};
  }
};
