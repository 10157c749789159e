#pragma once
#include "activations/soft_cap.cuh"

// f = c(a) s(a) with c the soft cap and s the sigmoid;  f' = c' s + c s'
template <class T> struct Situ {
  SoftCap<T> soft_cap;

  DEVICE Curve<T> operator()(T a) const {
    Curve<T> c = soft_cap(a), s = logistic(a);
    return {c.value * s.value, c.slope * s.value + c.value * s.slope};
  }
};
