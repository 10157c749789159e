#pragma once
#include "common/math.cuh"

// f = cap tanh(a / cap)
template <class T> struct SoftCap {
  T cap;

  DEVICE Curve<T> operator()(T a) const {
    Curve<T> t = hyperbolic_tangent(a * reciprocal(cap));
    return {cap * t.value, t.slope};
  }
};
