#pragma once
#include "common/math.cuh"

template <class T> struct Identity {
  DEVICE Curve<T> operator()(T a) const { return {a, 1}; }
};
