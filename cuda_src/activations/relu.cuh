#pragma once
#include "common/math.cuh"

template <class T> struct Relu {
  DEVICE Curve<T> operator()(T a) const {
    T value = nan_max(a, T(0));
    return {value, a > 0 ? T(1) : value};  // the value is 0 there, or the NaN to pass on
  }
};
