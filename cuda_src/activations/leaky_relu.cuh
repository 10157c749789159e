#pragma once
#include "common/math.cuh"

template <class T> struct LeakyRelu {
  T slope;

  DEVICE Curve<T> operator()(T a) const {
    if (a > 0) return {a, 1};
    return {slope * a, a != a ? a : slope};
  }
};
