#pragma once
#include "common/math.cuh"

template <class T> struct Tanh {
  DEVICE Curve<T> operator()(T a) const { return hyperbolic_tangent(a); }
};
