// An activation's backward pass, with dx quantised along its rows. The work is divided as in activation_backward.cuh,
// with 8 adjacent columns for each thread. The threads that share a scale combine their amaxes before they store.
#pragma once
#include "kernels/activation_backward.cuh"
#include "kernels/parts.cuh"

template <class P> DEVICE void quantize_gradients(const P& p) {
  Backward<P> work(p);
  for_each_input(p, work.tile, [&](typename P::Index row, const RowInputs<P>& in, const BandInputsOf<P>& band) {
    PartsOfRow<P> parts(p, work.tile, row);
    typename P::Math dx[2][part_size] = {};
    work.compute(row, in, band, dx[0], dx[1]);
    parts.store(p, dx, in.is_live);
  });
  work.finish_band();
}
