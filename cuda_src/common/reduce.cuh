// Reductions within a block, always in the same order. Every thread of the block must call them.
#pragma once
#include "common/math.cuh"
#include "common/matrix.cuh"

struct Add {
  template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};

// Reduces over every Lanes adjacent threads of a warp, a power of two. All of them get the result.
template <int Lanes, class T, class Combine = Add> DEVICE T reduce_lanes(T value, Combine combine = {}) {
  UNROLL for (int distance = Lanes / 2; distance; distance /= 2)
    value = combine(value, exchange_lanes(value, distance));
  return value;
}

// Reduces over the threads that share a row, which all get the result. Zero must be neutral for `combine`.
// A row of several warps needs one T of shared memory per warp.
template <class P, class T, class Combine = Add> DEVICE T reduce_row(T value, Combine combine = {}) {
  value = reduce_lanes<P::row_lanes>(value, combine);
  if constexpr (P::row_spans_warps) {
    int warps = blockDim.x / warp_size, in_warp = threadIdx.x % warp_size;
    T* of_warp = shared_memory<T>() + threadIdx.y * warps;
    if (in_warp == 0) of_warp[threadIdx.x / warp_size] = value;
    block_barrier();
    value = reduce_lanes<warp_size>(in_warp < warps ? of_warp[in_warp] : T(), combine);
    if constexpr (P::loops) block_barrier();
  }
  return value;
}

// Takes the block as `depth` rows, a power of two, of `across` threads, and adds up `values` down each column of
// threads. The thread with down == 0 gets the sums. Needs N values of shared memory per thread.
template <int N, class T> DEVICE void sum_down(T (&values)[N], int position, int across, int down, int depth) {
  T* slots = shared_memory<T>() + position;
  for (int half = depth / 2; half; half /= 2) {
    if (down >= half && down < 2 * half) {
      UNROLL for (int i = 0; i < N; ++i) slots[(down * N + i) * across] = values[i];
    }
    block_barrier();
    if (down < half) {
      UNROLL for (int i = 0; i < N; ++i) values[i] += slots[((down + half) * N + i) * across];
    }
  }
}

// Adds up over the threads that share their columns. The one with threadIdx.y == 0 gets the sums.
template <int N, class T> DEVICE void sum_columns(T (&values)[N]) {
  sum_down(values, threadIdx.x, blockDim.x, threadIdx.y, blockDim.y);
}

// Adds up `values` down the block, and stores the sums in row `band` of `partials`, unless that is Absent. It begins
// with a barrier, so shared memory may have been in use until the call.
template <class Partials, class L, class Index, int N, class T>
DEVICE void store_column_sums(const Partials& partials, const L& lane, Index band, T (&values)[N]) {
  if constexpr (!same<Partials, Absent>) {
    block_barrier();
    sum_columns(values);
    if (threadIdx.y == 0) partials.store(lane, Row<Index>{band}, values);
  }
}

// Like store_column_sums, for one sum over the whole block. It goes to row blockIdx.x of `partials`.
template <class Index, class Partials, class T> DEVICE void store_block_sum(const Partials& partials, T (&value)[1]) {
  if constexpr (!same<Partials, Absent>) {
    int thread = threadIdx.y * blockDim.x + threadIdx.x;
    block_barrier();
    sum_down(value, 0, 1, thread, blockDim.x * blockDim.y);
    if (thread == 0) partials.store(Row<Index>{Index(blockIdx.x)}, value[0]);
  }
}
