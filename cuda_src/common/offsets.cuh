// A running total over the counts of groups of rows, by one warp. It tells where each group ends.
#pragma once
#include "common/matrix.cuh"

// For each group from `begin` to `end`, calls put(group, total), where the total is `before` and all counts up to and
// including this group's, combined by `join`. Returns the last total. Counts are first clamped to [0, most].
// All threads of one warp must call it. Each takes PerThread groups at a time.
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
