#pragma once
#include "common/math.cuh"

// The slope is 0 at both kinks.
template <class T> struct Relu6 {
  DEVICE Curve<T> operator()(T a) const { return {nan_min(nan_max(a, T(0)), T(6)), a != a ? a : T(a > 0 && a < 6)}; }
};
