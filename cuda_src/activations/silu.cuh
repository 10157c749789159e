#pragma once
#include "common/math.cuh"

// f = a s(alpha a) with s the sigmoid;  f' = s + alpha a s'
template <class T> struct Silu {
  T alpha;

  DEVICE Curve<T> operator()(T a) const {
    Curve<T> s = logistic(alpha * a);
    return {a * s.value, s.value + alpha * (a * s.slope)};  // alpha a alone could overflow
  }
};
