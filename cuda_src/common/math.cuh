// The arithmetic that activations are built from, in float and in double.
#pragma once
#include "common/hardware.cuh"

// A function's value at a point and its derivative there. The compiler drops whichever goes unused.
template <class T> struct Curve {
  T value, slope;
};

// A Curve that also has the derivatives by the up and by each parameter. Those that the plan did not ask for are 0.
template <class T, int Parameters> struct Surface {
  T value, slope, up_slope, parameter_slope[Parameters ? Parameters : 1];
  bool has_large_angle;  // if so, the values are right only if the functor was called with `large_angles`
};

// Unlike fmin and fmax, these keep a NaN.
template <class T> DEVICE T nan_min(T a, T b) { return a < b || a != a ? a : b; }
template <class T> DEVICE T nan_max(T a, T b) { return a > b || a != a ? a : b; }

DEVICE float magnitude(float a) { return fabsf(a); }
DEVICE double magnitude(double a) { return fabs(a); }
DEVICE float with_sign(float a, float sign) { return copysignf(a, sign); }
DEVICE double with_sign(double a, double sign) { return copysign(a, sign); }
DEVICE float reciprocal(float a) { return quick_reciprocal(a); }
DEVICE double reciprocal(double a) { return 1 / a; }
DEVICE float inverse_root(float a) { return rsqrtf(a); }
DEVICE double inverse_root(double a) { return 1 / sqrt(a); }

// exp(factor a). The factor shares its multiplication with the change of base.
DEVICE float exp_times(float factor, float a) { return quick_exp2(factor * 1.44269504f * a); }
DEVICE double exp_times(double factor, double a) { return exp(factor * a); }

// c0 + c1 x + c2 x^2 + ...
template <class T, class... Rest> DEVICE T polynomial(T x, T c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return c0;
  else return c0 + x * polynomial(x, rest...);
}

// exp(a) - 1 and exp(a). Near 0 the difference cancels, and a minimax fit takes over. Its relative error is 5e-7.
DEVICE Curve<double> exp_minus_one(double a) { return {expm1(a), exp(a)}; }
DEVICE Curve<float> exp_minus_one(float a) {
  float power = a * 1.44269504f, e = quick_exp2(power);
  if (magnitude(power) < 127) e += e * fmaf(power, -0.693147182f, a);  // makes up for the rounding of `power`
  float fit = a * polynomial(a, 1.0f, 0.499993801f, 0.16666837f, 0.041876629f, 0.00833815616f);
  return {magnitude(a) < 0.35f ? fit : e - 1, e};
}

// Not inlined: its registers and local memory would slow down the callers' loops, which hardly ever get here.
RARELY_CALLED Curve<float> sine_of_large(float a) { return {sin(a), cos(a)}; }

DEVICE bool is_large_angle(double) { return false; }
DEVICE bool is_large_angle(float a) { return magnitude(a) > 131072; }

// sin a and cos a. In float the sine is good to 3e-7 of its value + 2e-10, and the cosine to 3e-7.
// A caller that has ruled out large angles is spared a branch.
DEVICE Curve<double> sine(double a, bool = true) { return {sin(a), cos(a)}; }
DEVICE Curve<float> sine(float a, bool may_be_large = true) {
  // a = n pi + r. Adding 1.5 * 2^23 rounds to a whole number, and leaves its parity in the last bit.
  float shifted = fmaf(a, 0.318309886f, 12582912.0f), n = shifted - 12582912.0f;
  float r = fmaf(n, 8.74227766e-8f, fmaf(n, -3.14159274f, a));  // pi in two parts
  u32 sign = float_bits(shifted) << 31;
  float square = r * r, signed_r = bits_float(float_bits(r) ^ sign);
  float odd = polynomial(square, 1.0f, -0.166666597f, 0.0083330581f, -0.000198089503f, 2.60426577e-6f);
  float even = polynomial(square, 1.0f, -0.499999285f, 0.0416639075f, -0.00138552766f, 2.31787781e-5f);
  Curve<float> s = {signed_r * odd, bits_float(float_bits(even) ^ sign)};
  if (may_be_large && is_large_angle(a)) s = sine_of_large(a);  // n may be too far off for the fits
  return s;
}

// The sigmoid s(z) and its slope s (1 - s), both from exp(-|z|), so that nothing overflows or cancels in the tails.
template <class T> DEVICE Curve<T> logistic(T z) {
  T e = exp_times(T(-1), magnitude(z));
  T upper = reciprocal(1 + e), lower = e * upper;
  return {z < 0 ? lower : upper, lower * upper};
}

// tanh a = (1 - e) / (1 + e) with e = exp(-2 |a|). Near 0 that cancels, and the Taylor series takes over.
template <class T> DEVICE Curve<T> hyperbolic_tangent(T a) {
  T e = exp_times(T(-2), magnitude(a));
  T r = reciprocal(1 + e);
  T slope = 4 * e * r * r;
  if constexpr (same<T, double>) {
    return {tanh(a), slope};
  } else {
    T series = a * polynomial(a * a, 1.0f, -1.0f / 3, 2.0f / 15, -17.0f / 315);
    return {magnitude(a) < 0.25f ? series : with_sign(r - e * r, a), slope};
  }
}

// Phi(a) and phi(a), the normal distribution function and its density.
template <class T> DEVICE Curve<T> normal_cdf(T a) {
  T bell = exp_times(T(-0.5), a * a), density = T(0.39894228040143268) * bell;
  if constexpr (same<T, double>) {
    return {erfc(-0.70710678118654752 * a) / 2, density};
  } else {
    // A minimax fit of Phi(-|a|) / bell, so the tail keeps its relative accuracy and shares the density's exp.
    // Its error is 2.4e-7 up to |a| = 3 and 5e-6 up to 13.5.
    T t = reciprocal(1 + 0.26f * magnitude(a));
    T tail = bell * t *
             polynomial(t, 0.103481972f, 0.10765404f, 0.0708290192f, 0.172855411f, -0.115221191f, 0.235021829f,
                        -0.074621196f);
    return {a < 0 ? tail : 1 - tail, density};
  }
}
