#pragma once
#include "common/math.cuh"

// f = beta a + alpha_p a^2 for a > 0, else beta a + alpha_n (expm1(min(a, eps)) - a)
template <class T> struct Xielu {
  T alpha_p, alpha_n, beta, eps;

  DEVICE Curve<T> operator()(T a) const {
    T e = exp_minus_one(nan_min(a, eps)).value, growth = alpha_p * a;
    Curve<T> above = {growth * a, 2 * growth}, below = {alpha_n * (e - a), alpha_n * (a > eps ? -1 : e)};
    Curve<T> bend = a > 0 ? above : below;
    return {beta * a + bend.value, beta + bend.slope};
  }
};
