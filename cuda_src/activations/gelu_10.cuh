#pragma once
#include "activations/gelu.cuh"

// GELU clipped to [-10, 10]. It never comes near the lower bound.
template <class T> struct Gelu10 {
  DEVICE Curve<T> operator()(T a) const { return a > 10 ? Curve<T>{10, 0} : Gelu<T>()(a); }
};
