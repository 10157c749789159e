#pragma once
#include "common/math.cuh"

// f = a t, where t = tanh(softplus a) = n / (n + 2) with e = exp a and n = e (e + 2);  t' = 4 e (e + 1) / (n + 2)^2
template <class T> struct Mish {
  DEVICE Curve<T> operator()(T a) const {
    T bounded = nan_min(a, T(21));  // t is 1 from here on, even in double
    T e = exp_times(T(1), bounded), n = e * (e + 2);
    T r = reciprocal(n + 2), t = n * r;
    return {a * t, t + bounded * (4 * (e * r) * ((e + 1) * r))};
  }
};
