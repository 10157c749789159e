// Arrays in device memory, and the columns of a row that one thread reads and writes.
#pragma once
#include "common/numbers.cuh"
#include "common/rows.cuh"

// A thread's columns: Chunks chunks of Chunk adjacent columns, Step columns apart. Its neighbours have the chunks in
// between, so a warp's accesses are coalesced however short a chunk is. A Ragged row may end inside a chunk.
// With Clears, columns past the row's end load as zeros. Left undefined in a loop, they would tie up their registers
// from one load to the next.
template <class Index, int Chunk, int Chunks, int Step, bool Ragged, bool Clears = false> struct Lane {
  static constexpr int chunk = Chunk, size = Chunk * Chunks;
  static constexpr bool ragged = Ragged, clears = Clears;
  Index first, width;

  // i counts the thread's own values, from 0 to `size`.
  static DEVICE int distance(int i) { return i / Chunk * Step + i % Chunk; }
  DEVICE Index column(int i) const { return first + distance(i); }
  DEVICE bool has(int i) const { return distance(Ragged ? i : i / Chunk * Chunk) < width - first; }
  // Whether all columns of the thread's strip lie within the row. Its threads agree on that, so they do not diverge.
  DEVICE bool strip_is_whole() const { return Chunks * Step <= width - first + first % Step; }
  // The column to prefetch. Those of a strip's threads are evenly spaced along it.
  DEVICE Index landmark() const { return first + Index(u64(first) % Step) * (Chunks - 1); }
  // The matching lane in a row that has N values for each column of this one.
  template <int N> DEVICE auto times() const {
    return Lane<Index, N * Chunk, Chunks, N * Step, Ragged, Clears>{N * first, N * width};
  }
  // The matching lane in a row that has one value for every two columns, as FP4 data does. The width must be even.
  DEVICE auto in_pairs() const {
    static_assert(Chunk > 1 || Step == 1);
    if constexpr (Chunk > 1) return Lane<Index, Chunk / 2, Chunks, Step / 2, Ragged>{first >> 1, width >> 1};
    else return Lane<Index, 1, Chunks / 2, 1, false>{first >> 1, width >> 1};
  }
};

// A thread's values, still as the bits that were loaded. Decoding one waits for its load, so `get` does it on demand.
template <class T, int Size, int Access> struct Loaded {
  Bits<Access * sizeof(T)> bits[Size / Access];

  template <class Math> DEVICE Math get(int i = 0) const { return decode<T, Math>(bits[i / Access], i % Access); }
};

// A Map gives the column in memory for a column of the result. This is the plain one; pairs.cuh has another.
struct SameColumn {
  template <class Index> DEVICE Index operator()(Index column) const { return column; }
};

// An array with Rank outer axes and then columns, which are adjacent in memory unless Strided. Access is the number of
// elements that one aligned instruction moves. The offset and the strides are in bytes.
template <class T, int Rank, int Access, bool Strided, class Stride> struct Matrix {
  char* base;
  Stride offset, strides[Rank + Strided];  // of the rows, then of the columns unless they are adjacent

  template <class Index> DEVICE char* start(const Row<Index, Rank>& row, i64 column_bytes = 0) const {
    char* at = base + offset + column_bytes;  // the same for every row, so a loop computes it once
    UNROLL for (int axis = 0; axis < Rank; ++axis) at = stepped(at, row.at[axis], strides[axis]);
    return at;
  }

  DEVICE Stride column_stride() const { return Strided ? strides[Rank - !Strided] : Stride(sizeof(T)); }

  // The view [index, :, column:]. A loop down its rows has less address arithmetic to do.
  template <class Index> DEVICE Matrix<T, 1, Access, Strided, Stride> from(Index index, Index column) const {
    static_assert(Rank == 2);
    char* first = start(Row<Index, 2>{index, 0}, i64(column) * column_stride());
    if constexpr (Strided) return {first, 0, {strides[1], strides[2]}};
    else return {first, 0, {strides[1]}};
  }

  // For arrays with one value per row.
  template <class R> DEVICE Loaded<T, 1, 1> load(const R& row) const { return {{load_bits<sizeof(T)>(start(row))}}; }
  template <class R, class Math> DEVICE void store(const R& row, Math value) const {
    store_value<T>(start(row), value);
  }

  // Columns past the end of the row hold any value.
  template <class L, class R, class Map = SameColumn>
  DEVICE Loaded<T, L::size, Access> load(const L& lane, const R& row, const Map& map = {}) const {
    constexpr int size = sizeof(T);
    Loaded<T, L::size, Access> loaded;
    if constexpr (L::clears) loaded = {};
    auto whole = [&](int i, const char* from) { loaded.bits[i / Access] = load_bits<Access * size>(from); };
    auto single = [&](int i, const char* from) {
      if (i % Access == 0) loaded.bits[i / Access] = {};
      Bits<size> one = load_bits<size>(from);
      UNROLL for (int w = 0; w < (size + 3) / 4; ++w)
        loaded.bits[i / Access].word[i % Access * size / 4 + w] |= one.word[w] << i % Access * size % 4 * 8;
    };
    visit(lane, row, map, whole, single);
    return loaded;
  }

  template <class L, class R, class Math, class Map = SameColumn>
  DEVICE void store(const L& lane, const R& row, const Math* values, const Map& map = {}) const {
    auto whole = [&](int i, char* to) { store_bits(to, encode<T, Access>(values + i)); };
    visit(lane, row, map, whole, [&](int i, char* to) { store_value<T>(to, values[i]); });
  }

  template <class L, class R, class Map = SameColumn>
  DEVICE void prefetch(const L& lane, const R& row, const Map& map = {}) const {
    if (!Strided && lane.landmark() < lane.width) prefetch_to_l2(start(row, i64(map(lane.landmark())) * sizeof(T)));
  }

  // Calls whole(i, address) for each full access within the row, and single(i, address) for each element of its tail.
  template <class L, class R, class Map, class Whole, class Single>
  DEVICE void visit(const L& lane, const R& row, const Map& map, Whole whole, Single single) const {
    Stride stride = column_stride();
    char* first = start(row, same<Map, SameColumn> ? i64(lane.first) * stride : 0);
    auto address = [&](int i) {
      if constexpr (!same<Map, SameColumn>)
        return first + i64(map(lane.column(i - i % L::chunk))) * stride + i64(i % L::chunk) * stride;
      else if constexpr (Strided) return stepped(first, L::distance(i), stride);
      else return first + L::distance(i) * sizeof(T);  // constant offsets from one pointer
    };
    if (L::size / Access > 2 && lane.strip_is_whole()) {  // one bounds check for all accesses
      UNROLL for (int i = 0; i < L::size; i += Access) whole(i, address(i));
      return;
    }
    UNROLL for (int i = 0; i < L::size; i += Access) {
      if (lane.has(i + Access - 1)) {
        whole(i, address(i));
      } else if constexpr (L::ragged) {
        UNROLL for (int j = i; j < i + Access - 1; ++j)
          if (lane.has(j)) single(j, address(j));
      }
    }
  }
};

// Stands in for an array that the call does not have: reads as zero and stores nothing.
struct Absent {
  struct Zero {
    template <class Math> DEVICE Math get(int = 0) const { return 0; }
    template <class Math> DEVICE Math gate(int) const { return 0; }
    template <class Math> DEVICE Math up(int) const { return 0; }
  };

  template <class... Any> DEVICE Zero load(const Any&...) const { return {}; }
  template <class... Any> DEVICE Absent from(const Any&...) const { return {}; }
  template <class... Any> DEVICE void prefetch(const Any&...) const {}
  template <class... Any> DEVICE void store(const Any&...) const {}
};

// Stands in for an array with one value per row, where the call gave a number.
template <class T> struct Constant {
  T value;

  template <class R> DEVICE Constant load(const R&) const { return *this; }
  template <class Math> DEVICE Math get(int = 0) const { return value; }
};
