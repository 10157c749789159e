#pragma once
#include "common/math.cuh"

// f = max(a, 0) + log(1 + exp(-|a|));  f' = sigmoid(a)
template <class T> struct Softplus {
  DEVICE Curve<T> operator()(T a) const {
    T e = exp_times(T(-1), magnitude(a)), excess;
    if constexpr (same<T, double>) {
      excess = log1p(e);
    } else {
      T q = e * reciprocal(2 + e);  // log(1 + e) = 2 atanh q, and q is at most 1/3
      excess = q * polynomial(q * q, 2.0f, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9, 2.0f / 11);
    }
    return {nan_max(a, T(0)) + excess, logistic(a).value};
  }
};
