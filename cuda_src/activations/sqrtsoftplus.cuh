#pragma once
#include "activations/softplus.cuh"

// f = sqrt(p) with p the softplus;  f' = p' / (2 f)
template <class T> struct Sqrtsoftplus {
  DEVICE Curve<T> operator()(T a) const {
    Curve<T> p = Softplus<T>()(a);
    T r = inverse_root(p.value), tail = exp_times(T(0.5), a);  // p underflows long before its root does
    return a < -40 ? Curve<T>{tail, tail / 2} : Curve<T>{p.value * r, p.slope * r / 2};
  }
};
