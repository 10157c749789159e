// What the quantising kernels share. P has the formula's members, and Code, pow2, amax_floor and data.
#pragma once
#include "common/reduce.cuh"
#include "common/scales.cuh"
#include "kernels/formula.cuh"

template <class L, class Math> DEVICE u32 amax_of(const L& lane, const Math* y) {
  constexpr int run = L::ragged ? 1 : L::chunk;  // of columns that lie in the row together or not at all
  float amax = 0;
  UNROLL for (int i = 0; i < L::size; i += run) {
    float with_run = amax;
    UNROLL for (int j = i; j < i + run; ++j) with_run = nan_max(with_run, magnitude(float(y[j])));
    if (lane.has(i)) amax = with_run;
  }
  return size_bits(amax);
}

template <class P> DEVICE Scale scale_of(const P& p, u32 amax) {
  return scale_for<typename P::Code, P::pow2>(amax, p.amax_floor);
}

template <class P, class L>
DEVICE void store_data(const P& p, const L& lane, const RowInputs<P>& in, const typename P::Math* y, Scale scale) {
  float codes[L::size];
  UNROLL for (int i = 0; i < L::size; ++i) codes[i] = float(y[i]) * scale.inverse;
  p.data.store(lane, in.where, codes);
}
