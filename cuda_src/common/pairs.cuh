// The ways in which gates and ups lie in memory. Each takes a thread's columns of the result, and loads or stores the
// gates and the ups that belong to them.
#pragma once
#include "common/matrix.cuh"

// Two arrays, or two views of one. A unary op has an Absent up.
template <class Gate, class Up, class Map> struct Pair : Map {
  alignas(8) Gate gates;
  alignas(8) Up ups;

  DEVICE const Map& map() const { return *this; }  // a base class, so that an empty one takes no room

  template <class G, class U> struct Both {
    G gates;
    U ups;

    template <class Math> DEVICE Math gate(int i) const { return gates.template get<Math>(i); }
    template <class Math> DEVICE Math up(int i) const { return ups.template get<Math>(i); }
  };

  template <class L, class R> DEVICE auto load(const L& lane, const R& row) const {
    auto gate = gates.load(lane, row, map());
    auto up = ups.load(lane, row, map());
    return Both<decltype(gate), decltype(up)>{gate, up};
  }

  template <class L, class R> DEVICE void prefetch(const L& lane, const R& row) const {
    gates.prefetch(lane, row, map());
    ups.prefetch(lane, row, map());
  }

  template <class L, class R, class Math>
  DEVICE void store(const L& lane, const R& row, const Math* gate, const Math* up) const {
    gates.store(lane, row, gate, map());
    ups.store(lane, row, up, map());
  }
};

// The Map for a packed array in which runs of gates and runs of ups alternate. Each whole run before a column is
// followed by one of the other kind, which must be skipped.
struct Alternating {
  Divisor run;

  template <class Index> DEVICE Index operator()(Index column) const {
    return column + run.divide(column) * Index(run.value);
  }
};

// Alternating runs so short that one access brings both gates and ups, which are then separated in registers.
template <class Packed, int Run, bool GateFirst> struct Woven {
  Packed packed;

  static DEVICE int position(int i, bool is_gate) { return i + i / Run * Run + (is_gate == GateFirst ? 0 : Run); }

  template <class Values> struct Both {
    Values values;

    template <class Math> DEVICE Math gate(int i) const { return values.template get<Math>(position(i, true)); }
    template <class Math> DEVICE Math up(int i) const { return values.template get<Math>(position(i, false)); }
  };

  template <class L, class R> DEVICE void prefetch(const L& lane, const R& row) const {
    packed.prefetch(lane.template times<2>(), row);
  }

  template <class L, class R> DEVICE auto load(const L& lane, const R& row) const {
    auto values = packed.load(lane.template times<2>(), row);
    return Both<decltype(values)>{values};
  }

  template <class L, class R, class Math>
  DEVICE void store(const L& lane, const R& row, const Math* gate, const Math* up) const {
    Math values[2 * L::size];
    UNROLL for (int i = 0; i < L::size; ++i) {
      values[position(i, true)] = gate[i];
      values[position(i, false)] = up[i];
    }
    packed.store(lane.template times<2>(), row, values);
  }
};
