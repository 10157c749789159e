// From the experts' sizes to each one's first row, and the number of live rows last. One warp does it.
// Negative sizes count as 0 and sums stop at the last row, so that no counts can lead outside the arrays.
#pragma once
#include "common/matrix.cuh"

template <class P> DEVICE void group_offsets(const P& p) {
  constexpr int batch = 8;  // experts per lane and round
  int lane = threadIdx.x;
  i64 before_round = 0;
  for (i64 first = lane * batch; first - lane * batch <= p.experts; first += warp_size * batch) {
    i64 sizes[batch] = {}, own = 0;
    UNROLL for (int i = 0; i < batch; ++i)
      if (first + i < p.experts) sizes[i] = p.sizes.load(Row<i64>{first + i}).template get<i64>();
    UNROLL for (int i = 0; i < batch; ++i) own += sizes[i] = lesser(greater(sizes[i], 0ll), p.rows);

    i64 before = before_round, total = own;
    UNROLL for (int distance = 1; distance < warp_size; distance *= 2) {
      i64 other = exchange_lanes(total, distance);
      if (lane & distance) before += other;
      total += other;
    }
    UNROLL for (int i = 0; i < batch; ++i) {
      if (first + i <= p.experts) p.offsets.store(Row<i64>{first + i}, lesser(before, p.rows));
      before += sizes[i];
    }
    before_round = lesser(before_round + total, p.rows);
  }
}
