// Arrays in device memory, and the columns of a row that one thread reads and writes.
#pragma once
#include "common/numbers.cuh"
#include "common/rows.cuh"

// A thread owns Chunks runs of Chunk adjacent columns, Step columns apart. Its neighbours own the runs in between,
// so a warp's accesses are coalesced however short the runs are. Only a Ragged width can end inside a run.
template <class Index, int Chunk, int Chunks, int Step, bool Ragged> struct Lane {
  static constexpr int chunk = Chunk, size = Chunk * Chunks;
  static constexpr bool ragged = Ragged;
  Index first, width;

  DEVICE Index column(int i) const { return first + (i / Chunk * Step + i % Chunk); }
  DEVICE bool has(int i) const { return column(Ragged ? i : i / Chunk * Chunk) < width; }
  // The same columns in a row that has N values for each.
  template <int N> DEVICE Lane<Index, N * Chunk, Chunks, N * Step, Ragged> times() const { return {N * first, N * width}; }
};

// A thread's values as they were loaded. Decoding waits for the load, so it is put off until the value is needed.
template <class T, int Size, int Access> struct Loaded {
  Bits<Access * sizeof(T)> part[Size / Access];

  template <class Math> DEVICE Math get(int i = 0) const { return decode<T, Math>(part[i / Access], i % Access); }
};

struct SameColumn {
  template <class Index> DEVICE Index operator()(Index column) const { return column; }
};

// Access is the number of elements that one aligned instruction moves. Strides are in bytes.
template <class T, int Rank, int Access, bool Strided> struct Matrix {
  char* base;
  i64 offset, row_stride[Rank], column_stride;

  template <class Index> DEVICE char* start(const Row<Index, Rank>& row) const {
    i64 bytes = offset;
    UNROLL for (int axis = 0; axis < Rank; ++axis) bytes += widen(row.at[axis]) * row_stride[axis];
    return base + bytes;
  }

  // For arrays with one value per row.
  template <class R> DEVICE Loaded<T, 1, 1> load(const R& row) const { return {{load_bits<sizeof(T)>(start(row))}}; }
  template <class R, class Math> DEVICE void store(const R& row, Math value) const { store_value<T>(start(row), value); }

  // Columns past the end of the row hold any value.
  template <class L, class R, class Map = SameColumn>
  DEVICE Loaded<T, L::size, Access> load(const L& lane, const R& row, const Map& map = {}) const {
    Loaded<T, L::size, Access> loaded;
    const char* row_start = start(row);
    UNROLL for (int i = 0; i < L::size; i += Access) {
      const char* from = address(row_start, lane, i, map);
      if (lane.has(i + Access - 1)) {
        loaded.part[i / Access] = load_bits<Access * sizeof(T)>(from);
      } else if constexpr (L::ragged) {
        loaded.part[i / Access] = {};
        UNROLL for (int j = 0; j < Access - 1; ++j) {
          if (!lane.has(i + j)) continue;
          constexpr int size = sizeof(T);
          Bits<size> one = load_bits<size>(from + j * size);
          UNROLL for (int w = 0; w < (size + 3) / 4; ++w)
            loaded.part[i / Access].word[j * size / 4 + w] |= one.word[w] << j * size % 4 * 8;
        }
      }
    }
    return loaded;
  }

  template <class L, class R, class Math, class Map = SameColumn>
  DEVICE void store(const L& lane, const R& row, const Math* values, const Map& map = {}) const {
    char* row_start = start(row);
    UNROLL for (int i = 0; i < L::size; i += Access) {
      char* to = address(row_start, lane, i, map);
      if (lane.has(i + Access - 1)) {
        store_bits(to, encode<T, Access>(values + i));
      } else if constexpr (L::ragged) {
        UNROLL for (int j = 0; j < Access - 1; ++j)
          if (lane.has(i + j)) store_value<T>(to + j * sizeof(T), values[i + j]);
      }
    }
  }

  // Written so that without a map, all of a thread's accesses are constant offsets from one pointer.
  template <class Byte, class L, class Map>
  DEVICE Byte* address(Byte* row_start, const L& lane, int i, const Map& map) const {
    i64 stride = Strided ? column_stride : i64(sizeof(T));
    if constexpr (same<Map, SameColumn>) return row_start + lane.first * stride + (lane.column(i) - lane.first) * stride;
    else return row_start + map(lane.column(i - i % L::chunk)) * stride + i % L::chunk * stride;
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
  template <class... Any> DEVICE void store(const Any&...) const {}
};

// Stands in for an array whose rows all have one value, known at the launch.
template <class T> struct Constant {
  T value;

  template <class R> DEVICE Constant load(const R&) const { return *this; }
  template <class Math> DEVICE Math get(int = 0) const { return value; }
};
