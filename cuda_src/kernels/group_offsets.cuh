// From the groups' sizes, or their ends, to each one's first row, and the number of live rows last. One warp does it.
// Offsets never fall and stop at the last row, so that no counts can lead outside the arrays.
#pragma once
#include "common/matrix.cuh"

template <class P> DEVICE void group_offsets(const P& p) {
  constexpr int batch = 8;  // groups per lane and round
  auto join = [&](i64 a, i64 b) { return P::are_ends ? greater(a, b) : lesser(a + b, p.rows); };
  int lane = threadIdx.x;
  i64 before_round = 0;
  for (i64 first = lane * batch; first - lane * batch <= p.groups; first += warp_size * batch) {
    i64 counts[batch] = {}, total = 0;
    UNROLL for (int i = 0; i < batch; ++i)
      if (first + i < p.groups) counts[i] = p.counts.load(Row<i64>{first + i}).template get<i64>();
    UNROLL for (int i = 0; i < batch; ++i) {
      counts[i] = lesser(greater(counts[i], 0ll), p.rows);
      total = join(total, counts[i]);
    }
    i64 before = before_round;
    UNROLL for (int distance = 1; distance < warp_size; distance *= 2) {
      i64 other = exchange_lanes(total, distance);
      if (lane & distance) before = join(before, other);
      total = join(total, other);
    }
    UNROLL for (int i = 0; i < batch; ++i) {
      if (first + i <= p.groups) p.offsets.store(Row<i64>{first + i}, before);
      before = join(before, counts[i]);
    }
    before_round = join(before_round, total);
  }
}
