#pragma once
#include "common/math.cuh"

// f = a Phi(a);  f' = Phi + a phi
template <class T> struct Gelu {
  DEVICE Curve<T> operator()(T a) const {
    Curve<T> cdf = normal_cdf(a);
    return {a * cdf.value, cdf.value + a * cdf.slope};
  }
};
