// From the groups' sizes, or their ends, to their offsets: each group's first row, and last the number of live rows.
// One block does it, with a range of the groups for each warp. Offsets never decrease and never pass the number of
// rows, so that bad counts cannot lead a kernel outside its arrays.
#pragma once
#include "common/bands.cuh"
#include "common/offsets.cuh"

template <class P> DEVICE void group_offsets(const P& p) {
  constexpr int per_thread = 8;
  auto join = [&](i64 a, i64 b) { return P::are_ends ? greater(a, b) : lesser(a + b, p.rows); };
  int warp = threadIdx.x / warp_size;
  i64 begin = warp * p.per_warp, end = lesser(begin + p.per_warp, p.groups), before = 0;
  if constexpr (P::several_warps) {  // a first scan gives each warp the total of the warps before it
    i64 total = scan_counts<per_thread>(p.counts, begin, end, p.most, 0ll, join, [](i64, i64) {});
    if (threadIdx.x % warp_size == 0) shared_memory<i64>()[warp] = total;
    block_barrier();
    for (int earlier = 0; earlier < warp; ++earlier) before = join(before, shared_memory<i64>()[earlier]);
  }
  if (threadIdx.x == 0) p.offsets.store(Row<i64>{0}, 0ll);
  auto put = [&](i64 group, i64 offset) { p.offsets.store(Row<i64>{group + 1}, offset); };
  scan_counts<per_thread>(p.counts, begin, end, p.most, before, join, put);
}
