// Dense arrays of short rows with an odd width. Such rows are not aligned, so a thread could only move single elements.
// But a window of many rows is one aligned range of memory, which the block can move in whole vectors.
#pragma once
#include "common/transposed.cuh"

// Stands in for a Matrix, but loads and stores in the window, which `fill` and `drain` copy from and to the array.
//   Height   the window's rows, laid out as in the array
//   Moves    the 16-byte vectors that a thread copies; 0 for the second half of a packed array, which shares a window
//   Sure     how many of its columns every thread has within the row, and can store without a bounds check
//   At       the window's first byte in shared memory
//   Threads  in the block
template <class T, int Height, int Moves, int Sure, int At, int Threads> struct ShortRows {
  static constexpr int size = sizeof(T), height = Height, moves = Moves, vector = 16, cache_line = 128;
  char* base;
  i32 pitch, first;  // in bytes: from row to row, and from a row's start to this half of a packed array

  static DEVICE char* window() { return shared_past_row_sums<char>() + At; }
  static DEVICE int thread() { return threadIdx.y * blockDim.x + threadIdx.x; }
  static DEVICE int position(int n) { return (thread() + n * Threads) * vector; }

  template <class L, class R> DEVICE char* slot(const L& lane, const R& row) const {
    return window() + row.line * pitch + first + int(lane.first) * size;
  }

  // What `load` returns. It reads shared memory only in `get`, so it can be made before the window is filled.
  template <class L> struct Parked {
    const char* first;

    template <class Math> DEVICE Math get(int i) const {
      return decode<T, Math>(load_shared<size>(first + L::distance(i) * size), 0);
    }
  };

  template <class L, class R, class... Map> DEVICE Parked<L> load(const L& lane, const R& row, const Map&...) const {
    return {slot(lane, row)};
  }

  template <class L, class R, class Math, class... Map>
  DEVICE void store(const L& lane, const R& row, const Math* results, const Map&...) const {
    UNROLL for (int i = 0; i < L::size; ++i)
      if (i < Sure || lane.has(i)) store_shared(slot(lane, row) + L::distance(i) * size, encode<T, 1>(results + i));
  }

  template <class... Any> DEVICE void prefetch(const Any&...) const {}

  // The bytes of `most` rows from the window's top, or of fewer where the rows end.
  template <class W> DEVICE int bytes_of(const W& rows, int most) const {
    return int(lesser(rows.end - rows.top, decltype(rows.top)(most))) * pitch;
  }

  // The rows may end inside a vector. The first few threads copy an element of that tail each, at this byte.
  static DEVICE int in_tail(int bytes) { return bytes / vector * vector + thread() * size; }
};

template <class T, int... Sizes, class W, class Meanwhile>
DEVICE void fill(const ShortRows<T, Sizes...>& array, const W& window, Meanwhile meanwhile, SameColumn = {}) {
  using Array = ShortRows<T, Sizes...>;
  if constexpr (Array::moves == 0) {
    meanwhile();
  } else {
    const char* from = stepped(array.base, window.top, array.pitch);
    int bytes = array.bytes_of(window, Array::height), tail = Array::in_tail(bytes);
    Bits<16> held[Array::moves];
    UNROLL for (int n = 0; n < Array::moves; ++n)
      if (Array::position(n) + 16 <= bytes) held[n] = load_bits<16>(from + Array::position(n));
    meanwhile();
    int below = bytes + Array::thread() * Array::cache_line;
    if (window.prefetches && below < array.bytes_of(window, 2 * Array::height)) prefetch_to_l2(from + below);
    UNROLL for (int n = 0; n < Array::moves; ++n)
      if (Array::position(n) + 16 <= bytes) store_shared(Array::window() + Array::position(n), held[n]);
    if (tail < bytes) store_shared(Array::window() + tail, load_bits<sizeof(T)>(from + tail));
  }
}

template <class T, int... Sizes, class W>
DEVICE void drain(const ShortRows<T, Sizes...>& array, const W& window, SameColumn = {}) {
  using Array = ShortRows<T, Sizes...>;
  if constexpr (Array::moves > 0) {
    char* to = stepped(array.base, window.top, array.pitch);
    int bytes = array.bytes_of(window, Array::height), tail = Array::in_tail(bytes);
    UNROLL for (int n = 0; n < Array::moves; ++n) {
      int at = Array::position(n);
      if (at + 16 <= bytes) store_bits(to + at, load_shared<16>(Array::window() + at));
    }
    if (tail < bytes) store_bits(to + tail, load_shared<sizeof(T)>(Array::window() + tail));
  }
}
