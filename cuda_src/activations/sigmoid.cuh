#pragma once
#include "common/math.cuh"

template <class T> struct Sigmoid {
  DEVICE Curve<T> operator()(T a) const { return logistic(a); }
};
