// Bands for calls that leave their padding rows alone, and so need visit only the live ones.
//
// A live row's rank is its number among all live rows, and a group's offset is the rank of its first row. Each group
// lies in a slab of `slab_rows` rows. If that is 0, the groups follow one another, and a rank is the row itself.
#pragma once
#include "common/bands.cuh"
#include "common/offsets.cuh"

// Offsets that group_offsets has left in the workspace.
template <class Values> struct PreparedOffsets {
  Values values;

  template <class Index> DEVICE void prepare(Index, Index, Index) const {}
  template <class Index> DEVICE Index at(Index group) const {
    return values.load(Row<Index>{group}).template get<Index>();
  }
};

// Offsets of a few groups, which each block works out for itself. That spares a launch.
template <class Counts, int Batch> struct OwnOffsets {
  Counts counts;

  template <class Index> DEVICE void prepare(Index groups, Index most, Index rows) const {
    Index* table = shared_past_row_sums<Index>();
    int thread = threadIdx.y * blockDim.x + threadIdx.x;
    if (thread == 0) table[0] = 0;
    if (thread < warp_size) {
      auto join = [&](Index a, Index b) { return lesser(a + b, rows); };
      scan_counts<Batch>(counts, Index(0), groups, most, Index(0), join,
                         [&](Index i, Index end) { table[i + 1] = end; });
    }
    block_barrier();
  }

  template <class Index> DEVICE Index at(Index group) const { return shared_past_row_sums<Index>()[group]; }
};

// The group that a thread has reached.
template <class Index> struct Cursor {
  Index group, end, shift;  // end: the next group's offset; shift: from a rank to its row
};

// A fixed number of bands, chosen to fill the card. They go down the ranks in turns, blockDim.y rows at a time, so all
// get the same work however the groups are filled.
template <class Offsets, bool InSlabs, bool PerExpert> struct LiveRows {
  static constexpr bool per_expert = PerExpert;
  Divisor together;
  i64 groups, top_step, slab_rows;  // top_step: the largest power of two that is less than `groups`, or 0
  Offsets offsets;

  // Every thread of the block must call it. The band may meet any row, and `row_of` gives it live ones only.
  template <class Index> DEVICE Band<Index> find(Index, Index rows) const {
    offsets.prepare(Index(groups), InSlabs ? Index(slab_rows) : rows, rows);
    return {0, rows, rows, 0};
  }

  template <class Index> DEVICE Index total() const { return offsets.at(Index(groups)); }

  // The rank must be below the total, and no lower than the cursor's last one.
  template <class Index> DEVICE Index row_of(Index rank, Cursor<Index>& cursor) const {
    if constexpr (!InSlabs && !PerExpert) {
      cursor.end = total<Index>();
    } else if (rank >= cursor.end) {
      Index group = 0;
      KEEP_ROLLED for (Index step = Index(top_step); step; step >>= 1) {
        Index probe = lesser(group + step, Index(groups));
        if (offsets.at(probe) <= rank) group = probe;
      }
      cursor = {group, offsets.at(group + 1), InSlabs ? group * Index(slab_rows) - offsets.at(group) : 0};
    }
    return rank + cursor.shift;
  }
};

template <class Bands> inline constexpr bool follows_live_rows = false;
template <class Offsets, bool A, bool B> inline constexpr bool follows_live_rows<LiveRows<Offsets, A, B>> = true;
