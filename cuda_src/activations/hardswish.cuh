#pragma once
#include "common/math.cuh"

// f = a r with the ramp r = (clip(a, -3, 3) + 3) / 6;  f' = r + a / 6 strictly between the kinks, and r elsewhere
template <class T> struct Hardswish {
  DEVICE Curve<T> operator()(T a) const {
    constexpr T sixth = T(1) / 6;
    T ramp = (nan_min(nan_max(a, T(-3)), T(3)) + 3) * sixth;
    return {a * ramp, magnitude(a) < 3 ? (2 * a + 3) * sixth : ramp};
  }
};
