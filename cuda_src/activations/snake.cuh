#pragma once
#include "common/math.cuh"

// f = a + r sin(alpha a)^2 with r = 1 / (beta + 1e-9);  f' = 1 + 2 r alpha sin cos
template <class T> struct Snake {
  T alpha, beta;

  DEVICE Curve<T> operator()(T a) const {
    Curve<T> s = sine(alpha * a);
    T r = reciprocal(beta + T(1e-9));
    return {a + r * s.value * s.value, 1 + 2 * r * alpha * s.value * s.slope};
  }
};
