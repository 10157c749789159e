// A stable counting sort of the choices by expert. Each warp takes a range of adjacent choices, 32 in a turn, and goes
// through it twice: to count, and to give each choice its row. That row is its expert's first, plus the expert's
// choices in earlier blocks, in earlier warps, in the warp's earlier turns, and in its lower threads.
#pragma once
#include "kernels/route_counts.cuh"

template <class P> DEVICE void route(const P& p) {
  i32 in_warp = threadIdx.x, warp = threadIdx.y, warps = blockDim.y, block = blockIdx.x, experts = i32(p.experts);
  i32 thread = warp * warp_size + in_warp, threads = warps * warp_size;
  auto aligned = [&](i32 rows) { return p.align.divide(rows + i32(p.align.value) - 1) * i32(p.align.value); };

  // Tables with an entry for each expert. They start as counts of choices, and are then turned into row numbers.
  i32* all = shared_memory<i32>();  // the count in all blocks; then the row after its last choice
  i32* earlier = all + experts;     // the count in earlier blocks; then this block's first row
  i32* of_warps = earlier + experts;
  i32* own = of_warps + warp * experts;  // the count in this warp; then the warp's next row
  for (i32 i = thread; i < (warps + 2) * experts; i += threads) all[i] = 0;
  block_barrier();

  for_each_choice(p, [&](i32, i32 expert) {
    if (expert < 0) return;
    add_to_shared(own + expert, 1);
    if constexpr (!P::has_counts) add_to_shared(all + expert, 1);
  });
  if constexpr (P::has_counts) {
    constexpr int in_flight = 4;  // loads
    for (i32 expert = in_warp; expert < experts; expert += warp_size) {
      i32 total = 0, before = 0;
      for (i32 first = warp * in_flight; first < p.blocks; first += warps * in_flight) {
        i32 counts[in_flight] = {};
        UNROLL for (int i = 0; i < in_flight; ++i)
          if (first + i < p.blocks) counts[i] = p.counts.load(Row<i32, 2>{first + i, expert}).template get<i32>();
        UNROLL for (int i = 0; i < in_flight; ++i) total += counts[i], before += first + i < block ? counts[i] : 0;
      }
      add_to_shared(all + expert, total);
      add_to_shared(earlier + expert, before);
    }
  }
  block_barrier();

  if (warp == 0) {  // a running sum of the sizes, in which each thread takes some adjacent experts
    i32 share = (experts + warp_size - 1) / warp_size, first = in_warp * share, end = lesser(first + share, experts);
    i32 total = 0, start = 0;
    for (i32 expert = first; expert < end; ++expert) total += aligned(all[expert]);
    UNROLL for (int distance = 1; distance < warp_size; distance *= 2) {
      i32 other = exchange_lanes(total, distance);
      if (in_warp & distance) start += other;
      total += other;
    }
    for (i32 expert = first; expert < end; ++expert) {
      i32 size = aligned(all[expert]);
      if (block == 0) p.group_sizes.store(Row<i32>{expert}, size);
      all[expert] += start;
      earlier[expert] += start;
      start += size;
      if (block == 0) p.ends.store(Row<i32>{expert}, start);
    }
  }
  block_barrier();

  for (i32 expert = thread; expert < experts; expert += threads) {
    i32 row = earlier[expert];
    for (i32 w = 0; w < warps; ++w) {
      i32 count = of_warps[w * experts + expert];
      of_warps[w * experts + expert] = row;
      row += count;
    }
  }
  block_barrier();

  for_each_choice(p, [&](i32 choice, i32 expert) {
    u32 peers = lanes_with(expert);
    i32 rank = count_bits(peers & ((1u << in_warp) - 1)), row = expert < 0 ? -1 : own[expert] + rank;
    warp_barrier();
    if (expert >= 0 && rank == 0) own[expert] = row + count_bits(peers);
    warp_barrier();
    if (choice < p.count) p.rows.store(p.shape.split(choice), row);
    if (expert >= 0) p.choices.store(Row<i32>{row}, choice);
  });

  // The rows without a choice: each group's filler, and all after the last group.
  if (p.align.value > 1)
    for (i32 expert = block * warps + warp; expert < experts; expert += i32(p.blocks) * warps)
      for (i32 row = all[expert] + in_warp; row < aligned(all[expert]); row += warp_size)
        p.choices.store(Row<i32>{row}, -1);
  for (i32 row = aligned(all[experts - 1]) + block * threads + thread; row < p.row_count;
       row += i32(p.blocks) * threads)
    p.choices.store(Row<i32>{row}, -1);
}
