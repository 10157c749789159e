// Arrays whose memory runs down the columns, in a kernel whose threads run along the rows.
//
// The block moves a window of such an array between global and shared memory, with its threads running down the
// columns, so that the accesses are coalesced. In between, each thread finds its own columns in shared memory.
#pragma once
#include "common/pairs.cuh"

// A row's index in the arrays, and its `line`: its number within the window.
template <class Where> struct InWindow : Where {
  int line;
};

// A window's top left corner in the array, and the ends of the rows and columns that exist, which may cut it short.
template <class Shape, class Index> struct Window {
  const Shape& outer;
  Index top, end, left, width;
  bool prefetches;  // whether `fill` has the L2 cache fetch the window below this one
};

template <int Bytes> struct alignas(Bytes) Aligned : Bits<Bytes> {};

template <int Bytes> DEVICE Bits<Bytes> load_shared(const char* from) {
  if constexpr (Bytes == 1) return {{*reinterpret_cast<const u8*>(from)}};
  else if constexpr (Bytes == 2) return {{*reinterpret_cast<const u16*>(from)}};
  else return *reinterpret_cast<const Aligned<Bytes>*>(from);
}

template <int Bytes> DEVICE void store_shared(char* to, const Bits<Bytes>& bits) {
  if constexpr (Bytes == 1) *reinterpret_cast<u8*>(to) = u8(bits.word[0]);
  else if constexpr (Bytes == 2) *reinterpret_cast<u16*>(to) = u16(bits.word[0]);
  else *reinterpret_cast<Aligned<Bytes>*>(to) = {bits};
}

// Stands in for the Matrix `Values`, but loads and stores in the window, which `fill` and `drain` copy from and to it.
//   Access         the rows of a column that one instruction moves
//   Height, Width  of the window, which lies column by column in shared memory. Height is a power of two.
//   Chunk, Skew    Skew spare bytes follow every Chunk columns, so that neighbouring threads meet different banks
//   At             the window's first byte in shared memory
//   Threads        in the block, a power of two
template <class T, class Values, int Access, int Height, int Width, int Chunk, int Skew, int At, int Threads>
struct Transposed {
  static constexpr int size = sizeof(T), height = Height, access_bytes = Access * size, per_column = Height / Access;
  static constexpr int moves = (per_column * Width + Threads - 1) / Threads;  // accesses of each thread
  Values values;

  static DEVICE int distance(u32 column) { return column * Height * size + column / Chunk * Skew; }
  static DEVICE char* slot(u32 column, int line) {
    return shared_past_row_sums<char>() + At + distance(column) + line * size;
  }

  // What `load` returns. It reads shared memory only in `get`, so it can be made before the window is filled.
  template <class L> struct Parked {
    const char* first;

    template <class Math> DEVICE Math get(int i) const {
      return decode<T, Math>(load_shared<size>(first + distance(L::distance(i))), 0);
    }
  };

  template <class L, class R, class... Map> DEVICE Parked<L> load(const L& lane, const R& row, const Map&...) const {
    return {slot(lane.first % Width, row.line)};
  }

  template <class L, class R, class Math, class... Map>
  DEVICE void store(const L& lane, const R& row, const Math* results, const Map&...) const {
    char* first = slot(lane.first % Width, row.line);
    UNROLL for (int i = 0; i < L::size; ++i) store_shared(first + distance(L::distance(i)), encode<T, 1>(results + i));
  }

  template <class... Any> DEVICE void prefetch(const Any&...) const {}

  // The line and column of the thread's nth access. Each is a term for the thread plus a compile-time term for n.
  static DEVICE u32 thread() { return (threadIdx.y * blockDim.x + threadIdx.x) % Threads; }
  static DEVICE int line(int n) { return (thread() % per_column + n * Threads % per_column) * Access; }
  static DEVICE int columns_on(int n) { return n * Threads / per_column; }
  static DEVICE int column(int n) { return thread() / per_column + columns_on(n); }
  static DEVICE char* slot_of(int n) { return slot(column(n), line(n)); }
  static DEVICE bool has(int n) { return (n + 1) * Threads <= per_column * Width || column(n) < Width; }

  // Calls move(n, address) for each of this thread's accesses that lie in the array, `lower` rows below the window.
  template <class Shape, class Index, class Map, class Move>
  DEVICE void visit(const Window<Shape, Index>& window, const Map& map, int lower, Move move) const {
    auto stride = values.column_stride();
    auto start = [&](int n) {
      char* row = values.start(window.outer.split(window.top + lower + line(n)));
      return same<Map, SameColumn> ? stepped(row, window.left + column(0), stride) : row;
    };
    char* first = start(0);  // outside the tests below, or each access would compute it again
    auto address = [&](int n) {
      char* from = n * Threads % per_column ? start(n) : first;
      if constexpr (same<Map, SameColumn>) return stepped(from, columns_on(n), stride);
      else return stepped(from, map(window.left + column(n)), stride);
    };
    Index rows = window.end - window.top - lower, columns = window.width - window.left;
    if (moves > 4 && rows >= Height && columns >= Width) {  // one bounds check for all accesses
      UNROLL for (int n = 0; n < moves; ++n)
        if (has(n)) move(n, address(n));
    } else {
      UNROLL for (int n = 0; n < moves; ++n)
        if (has(n) && line(n) < rows && column(n) < columns) move(n, address(n));
    }
  }
};

template <class Array> inline constexpr bool is_transposed = false;
template <class T, class Values, int... Sizes> inline constexpr bool is_transposed<Transposed<T, Values, Sizes...>> =
    true;

// Copies the window to shared memory, if the array is transposed. `meanwhile` runs while the loads are in flight.
template <class Array, class W, class Meanwhile, class Map = SameColumn>
DEVICE void fill(const Array& array, const W& window, Meanwhile meanwhile, const Map& map = {}) {
  if constexpr (is_transposed<Array>) {
    constexpr int bytes = Array::access_bytes;
    Bits<bytes> held[Array::moves];
    array.visit(window, map, 0, [&](int n, const char* from) { held[n] = load_bits<bytes>(from); });
    meanwhile();
    if (window.prefetches) array.visit(window, map, Array::height, [](int, const char* at) { prefetch_to_l2(at); });
    UNROLL for (int n = 0; n < Array::moves; ++n)
      if (Array::has(n)) store_shared(Array::slot_of(n), held[n]);  // past the array's end, any value
  } else {
    meanwhile();
  }
}

template <class Gate, class Up, class Map, class W, class Meanwhile>
DEVICE void fill(const Pair<Gate, Up, Map>& pair, const W& window, Meanwhile meanwhile) {
  fill(pair.gates, window, [&] { fill(pair.ups, window, meanwhile, pair.map()); }, pair.map());
}

// Copies the window from shared memory, if the array is transposed.
template <class Array, class W, class Map = SameColumn>
DEVICE void drain(const Array& array, const W& window, const Map& map = {}) {
  if constexpr (is_transposed<Array>) {
    auto move = [](int n, char* to) { store_bits(to, load_shared<Array::access_bytes>(Array::slot_of(n))); };
    array.visit(window, map, 0, move);
  }
}

template <class Gate, class Up, class Map, class W>
DEVICE void drain(const Pair<Gate, Up, Map>& pair, const W& window) {
  drain(pair.gates, window, pair.map());
  drain(pair.ups, window, pair.map());
}
