#pragma once
#include "common/math.cuh"

template <class T> struct SquaredRelu {
  DEVICE Curve<T> operator()(T a) const {
    T positive = nan_max(a, T(0));
    return {positive * positive, 2 * positive};
  }
};
