#pragma once
#include "common/math.cuh"

// f = a s(z) with s the sigmoid and z = a (linear + cubic a^2);  f' = s + a s' (linear + 3 cubic a^2)
template <class T> struct GeluTanh {
  DEVICE Curve<T> operator()(T a) const {
    constexpr T linear = 1.5957691216057308, cubic = 1.5957691216057308 * 0.044715;
    T square = nan_min(a * a, T(900));  // s' is 0 from here on, and must not meet an infinity
    Curve<T> s = logistic(a * (linear + cubic * square));
    return {a * s.value, s.value + a * s.slope * (linear + 3 * cubic * square)};
  }
};
