// From the sizes of groups of rows to where each group ends.
#pragma once
#include "common/matrix.cuh"

// Calls put(group, the join of `before` and all counts up to this group's) for the groups from `begin` to `end`, and
// returns the last of these. Counts are first brought to between 0 and `most`. All lanes of one warp must call it, and
// each takes PerThread groups at a time.
template <int PerThread, class Index, class Counts, class Join, class Put>
DEVICE Index scan_counts(const Counts& counts, Index begin, Index end, i64 most, Index before, Join join, Put put) {
  int in_warp = (threadIdx.y * blockDim.x + threadIdx.x) % warp_size;
  KEEP_ROLLED for (; begin < end; begin += warp_size * PerThread) {
    Index first = begin + in_warp * PerThread, own[PerThread], total = 0, so_far = before;
    i64 given[PerThread] = {};
    UNROLL for (int i = 0; i < PerThread; ++i)
      if (first + i < end) given[i] = counts.load(Row<Index>{first + i}).template get<i64>();
    UNROLL for (int i = 0; i < PerThread; ++i) {
      own[i] = Index(lesser(greater(given[i], 0ll), most));
      total = join(total, own[i]);
    }
    UNROLL for (int distance = 1; distance < warp_size; distance *= 2) {
      Index other = exchange_lanes(total, distance);
      if (in_warp & distance) so_far = join(so_far, other);
      total = join(total, other);
    }
    UNROLL for (int i = 0; i < PerThread; ++i) {
      so_far = join(so_far, own[i]);
      if (first + i < end) put(first + i, so_far);
    }
    before = join(before, total);
  }
  return before;
}
