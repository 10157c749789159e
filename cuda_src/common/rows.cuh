// From a flat row number to an index on each outer axis.
#pragma once
#include "common/hardware.cuh"

// Division by a number that is fixed for the launch: a multiplication and a shift for 31-bit dividends.
struct Divisor {
  u32 magic, shift;
  i64 value;

  DEVICE i32 divide(i32 n) const { return (multiply_high(n, magic) + u32(n)) >> shift; }
  DEVICE i64 divide(i64 n) const { return n / value; }
};

template <class Index, class Stride> DEVICE char* stepped(char* address, Index steps, Stride stride) {
  return address + i64(steps) * stride;
}

// Shared memory after its first 256 bytes (ROW_SUM_BYTES in tiling.py), which reduce_row may overwrite at any time.
template <class T> DEVICE T* shared_past_row_sums() { return reinterpret_cast<T*>(shared_memory<char>() + 256); }

// A row of an array, as an index on each outer axis.
template <class Index, int Rank = 1> struct Row {
  Index at[Rank];
};

// The sizes of the outer axes, after the plan has merged those that it can. The first one's size is never read.
template <int Rank> struct Outer {
  Divisor size[Rank];

  template <class Index> DEVICE Row<Index, Rank> split(Index flat) const {
    Row<Index, Rank> row;
    UNROLL for (int axis = Rank - 1; axis > 0; --axis) {
      Index rest = size[axis].divide(flat);
      row.at[axis] = flat - rest * Index(size[axis].value);
      flat = rest;
    }
    row.at[0] = flat;
    return row;
  }
};
