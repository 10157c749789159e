#pragma once
#include "common/math.cuh"

// f = a Phi(a);  f' = Phi + a phi
template <class T> struct Gelu {
  DEVICE Curve<T> operator()(T a) const {
    T bell = exp_times(T(-0.5), a * a), cdf;
    if constexpr (same<T, double>) {
      cdf = erfc(-0.70710678118654752 * a) / 2;
    } else {
      // A minimax fit of Phi(-|a|) / bell, so the tail keeps its relative accuracy and shares the slope's exp.
      // Its error is 2.4e-7 up to |a| = 3 and 5e-6 up to 13.5.
      T t = reciprocal(1 + 0.26f * magnitude(a));
      T tail = bell * t * polynomial(t, 0.103481972f, 0.10765404f, 0.0708290192f, 0.172855411f, -0.115221191f,
                                     0.235021829f, -0.074621196f);
      cdf = a < 0 ? tail : 1 - tail;
    }
    return {a * cdf, cdf + T(0.39894228040143268) * (a * bell)};
  }
};
