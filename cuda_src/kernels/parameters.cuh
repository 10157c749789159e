// Functions whose parameters may differ from column to column and from expert to expert, and their gradients.
#pragma once
#include "common/reduce.cuh"
#include "common/tile.cuh"

template <class Math, int Size> struct PerColumn {
  Math at[Size];
};

// One parameter. Values is a Constant, or a Matrix whose rows are the experts', with one value or one per column.
// Partials, unless Absent, takes its gradient's partial sums: a row for each band, or a single value for each block.
template <int Position, bool HasColumns, class Values, class Partials> struct Parameter {
  static constexpr int position = Position;
  static constexpr bool has_columns = HasColumns, has_gradient = !same<Partials, Absent>;
  alignas(8) Values values;
  alignas(8) Partials partials;

  template <class L, class R> DEVICE auto load(const L& lane, const R& expert) const {
    if constexpr (HasColumns) return values.load(lane, expert);
    else return values.load(expert);
  }

  // Its value in each of the thread's columns. A band that is all padding has no expert, and loads nothing.
  template <class P> DEVICE auto of_band(const Tile<P>& tile) const {
    Row<typename P::Index> expert = {tile.band.expert};
    decltype(load(tile.lane, expert)) loaded = {};
    if (!P::has_padding || tile.band.begin < tile.band.live_end) loaded = load(tile.lane, expert);
    PerColumn<typename P::Math, Tile<P>::size> result;
    UNROLL for (int i = 0; i < Tile<P>::size; ++i) result.at[i] = loaded.template get<typename P::Math>(HasColumns * i);
    return result;
  }
};

// A generated functor, which gives a Surface, and where its parameters come from.
template <class Functor, class... Parameters> struct Parametric : Parameters... {};

// A thread's functor for each of its columns. They are made once for a band, which computes every term that depends on
// the parameters alone. Where the columns share their parameters, the compiler keeps a single copy.
template <class Functor, int Size> struct ColumnFunctors {
  static constexpr bool has_angles = Functor::has_angles;
  Functor of_column[Size];

  template <class... Values> DEVICE explicit ColumnFunctors(const Values&... values) {
    UNROLL for (int i = 0; i < Size; ++i) of_column[i] = Functor::with(values.at[i]...);
  }

  template <class Math> DEVICE auto operator()(int i, Math a, Math u = 0, bool large_angles = true) const {
    return of_column[i](a, u, large_angles);
  }
};

// A functor whose parameters are all numbers serves every column as it is.
template <class Functor> struct SharedFunctor {
  static constexpr bool has_angles = false;  // the functor tests for large angles by itself
  const Functor& functor;

  template <class Math> DEVICE auto operator()(int, Math a, Math = 0, bool = true) const { return functor(a); }
};

template <class Functor, class P> DEVICE auto for_band(const Functor& functor, const Tile<P>&) {
  return SharedFunctor<Functor>{functor};
}

template <class Functor, class... Parameters, class P>
DEVICE auto for_band(const Parametric<Functor, Parameters...>& function, [[maybe_unused]] const Tile<P>& tile) {
  return ColumnFunctors<Functor, Tile<P>::size>(static_cast<const Parameters&>(function).of_band(tile)...);
}

// A thread's running sum for one parameter's gradient.
template <class P, class Parameter> struct ParameterSum {
  using Math = typename P::Math;
  Math sums[Parameter::has_columns ? Tile<P>::size : 1] = {};

  // Columns past the row's end hold garbage. That is harmless in a sum per column, but a shared sum must skip them.
  template <class F> DEVICE void add(const Tile<P>& tile, int i, const F& f, Math weight) {
    if (Parameter::has_gradient && (Parameter::has_columns || tile.lane.has(i)))
      sums[Parameter::has_columns * i] += f.parameter_slope[Parameter::position] * weight;
  }

  DEVICE void store(const Parameter& parameter, const Tile<P>& tile) {
    if constexpr (Parameter::has_columns) store_column_sums(parameter.partials, tile.lane, tile.band_number, sums);
    else store_block_sum<typename P::Index>(parameter.partials, sums);
  }
};

// A ParameterSum for each parameter of a function. Every thread of the block must call `store`.
template <class P, class Function> struct ParameterSums {
  template <class... Any> DEVICE void add(const Any&...) {}
  template <class... Any> DEVICE void store(const Any&...) {}
};

template <class P, class Functor, class First, class... Rest>
struct ParameterSums<P, Parametric<Functor, First, Rest...>> {
  ParameterSum<P, First> first;
  ParameterSums<P, Parametric<Functor, Rest...>> rest;

  template <class F> DEVICE void add(const Tile<P>& tile, int i, const F& f, typename P::Math weight) {
    first.add(tile, i, f, weight);
    rest.add(tile, i, f, weight);
  }

  template <class Function> DEVICE void store(const Function& function, const Tile<P>& tile) {
    first.store(function, tile);
    rest.store(function, tile);
  }
};
