// The launch before `route`, where that has several blocks: it counts each block's choices of each expert. It divides
// the choices as `route` does, with p.per_warp adjacent ones for each warp, and counts in shared memory.
#pragma once
#include "common/matrix.cuh"

// Calls use(choice, expert) for the warp's choices, 32 at a time, in all its threads. The expert is -1 for a choice
// that is dropped or past the end.
template <class P, class Use> DEVICE void for_each_choice(const P& p, Use use) {
  i64 first = (i64(blockIdx.x) * blockDim.y + threadIdx.y) * p.per_warp;
  auto expert_of = [&](i64 choice) {
    if (choice >= lesser(first + p.per_warp, p.count)) return -1;
    i64 id = p.ids.load(p.shape.split(i32(choice))).template get<i64>();
    return id >= 0 && id < p.experts ? i32(id) : -1;
  };
  i32 next = expert_of(first + threadIdx.x);
  for (i64 start = first; start < lesser(first + p.per_warp, p.count); start += warp_size) {
    i32 expert = next;
    next = expert_of(start + warp_size + threadIdx.x);  // in flight meanwhile
    use(i32(start + threadIdx.x), expert);
  }
}

template <class P> DEVICE void route_counts(const P& p) {
  i32 thread = threadIdx.y * warp_size + threadIdx.x, threads = blockDim.y * warp_size;
  i32* counts = shared_memory<i32>();
  for (i32 expert = thread; expert < p.experts; expert += threads) counts[expert] = 0;
  block_barrier();
  for_each_choice(p, [&](i32, i32 expert) {
    if (expert >= 0) add_to_shared(counts + expert, 1);
  });
  block_barrier();
  for (i32 expert = thread; expert < p.experts; expert += threads)
    p.counts.store(Row<i32, 2>{i32(blockIdx.x), expert}, counts[expert]);
}
