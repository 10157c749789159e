// A thread's place in the work. A block takes one tile of columns in one band of rows: threadIdx.x runs along a row,
// threadIdx.y down the band.
#pragma once
#include "common/bands.cuh"

// P is the kernel's parameter struct, whose members for this come from `launch_tiles` in tiling.py. The grid is flat:
// consecutive blocks take the tiles of a band from left to right. With a P::stack above 1, they first go down that many
// bands in one tile.
template <class P> struct Tile {
  using Index = typename P::Index;
  static constexpr bool clears = P::unrolls_rows || (P::interleaves && !P::loops);
  using Columns = Lane<Index, P::chunk, P::chunks, P::strip * P::chunk, P::ragged, clears>;
  static constexpr int size = Columns::size;

  Index number, band_number;  // of the tile within its band, and of the band
  Index thread;               // counted along the whole row
  Index step;                 // from one of the thread's rows to its next
  Band<Index> band;
  Columns lane;

  DEVICE explicit Tile(const P& p) {
    Index stack = Index(blockIdx.x / P::stack), row_of_stacks = p.tiles.divide(stack);
    band_number = row_of_stacks * P::stack + Index(blockIdx.x % P::stack);
    number = stack - row_of_stacks * Index(p.tiles.value);
    thread = number * Index(blockDim.x) + Index(threadIdx.x);
    band = p.bands.find(band_number, Index(p.rows));
    step = Index(blockDim.y);
    if constexpr (P::interleaves) step *= Index(p.bands.together.value);
    Index in_strip = Index(u64(thread) % P::strip);
    lane = {(thread - in_strip) * size + in_strip * P::chunk, Index(p.width)};
  }

  // Has the L2 cache fetch the row p.ahead further down in each array, which unlike a load takes no registers. A tall
  // band that is not interleaved stops at its own end, since the next band's block has read those rows already.
  template <class... Arrays> DEVICE void prefetch_after(Index row, const P& p, const Arrays&... arrays) const {
    if constexpr (P::has_ahead) {
      Index later = row + Index(p.ahead), end = P::loops && !P::interleaves ? band.live_end : Index(p.rows);
      if (later < end) (arrays.prefetch(lane, p.outer.split(later)), ...);
    }
  }

  // Calls use(row, fetch(row)) for each of this thread's rows. Every thread of the block makes the same number of
  // calls, so `use` may hold barriers, and it must expect rows past the band's end.
  template <class Fetch, class Use> DEVICE void for_each_row(Fetch fetch, Use use) const {
    Index down = Index(threadIdx.y);
    if constexpr (!P::loops) {
      use(band.begin + down, fetch(band.begin + down));
    } else {
      auto next = fetch(band.begin + down);
      for (Index top = band.begin; top < band.end; top += step) {
        auto current = next;
        next = fetch(top + down + step);  // in flight during the arithmetic
        use(top + down, current);
      }
    }
  }
};
