// A store takes rows of values from any kernel, and leaves them as FP8 or FP4 data with their scales.
//
// A kernel does three things for a thread's columns of a row, which must all share one scale:
//   1. `fetch`, early, so that what an earlier launch has left arrives during the arithmetic;
//   2. `shared_amax`, with all threads of the block, to find the largest magnitude under that scale;
//   3. `put`, if the row exists.
#pragma once
#include "common/reduce.cuh"
#include "common/scales.cuh"

// The values that share a scale.
enum class Scope { block, square, row, tensor };

template <class Element, Scope Shared, int Block, Rounding Rounded> struct Format {
  using Code = Element;
  static constexpr Scope scope = Shared;
  static constexpr int block = Block;  // the columns that share a scale; 0 if a row or the tensor does
  static constexpr Rounding rounding = Rounded;
};

// What one launch does with a store. Lanes adjacent threads combine their amaxes. With FindsAmax, they also raise the
// amax in memory to theirs. KeepData and KeepScale leave the padding rows of those arrays unwritten.
template <int Lanes, bool FindsAmax, bool KeepData, bool KeepScale> struct Duties {
  static constexpr int lanes = Lanes;
  static constexpr bool finds_amax = FindsAmax, keep_data = KeepData, keep_scale = KeepScale;
};

// The arrays of a scale for the whole tensor: its amax, the scale if the caller gave one, and where the scale goes.
template <class Amax, class Given, class Result> struct TensorScale {
  static constexpr bool is_given = !same<Given, Absent>;
  alignas(8) Amax amax;
  alignas(8) Given given;
  alignas(8) Result result;
};

// The largest magnitude among the thread's values that lie within the row, as size_bits.
template <class L, class Math> DEVICE u32 amax_of(const L& lane, const Math* values) {
  constexpr int together = L::ragged ? 1 : L::chunk;  // columns that are all within the row, or all past its end
  float amax = 0;
  UNROLL for (int i = 0; i < L::size; i += together) {
    float with_these = amax;
    UNROLL for (int j = i; j < i + together; ++j) with_these = nan_max(with_these, unflushed_size(float(values[j])));
    if (lane.has(i)) amax = with_these;
  }
  return size_bits(amax);
}

// F is a Format, D the Duties, and Scales a layout from scales.cuh. Shape splits a row's number into the outer axes.
// Where no block of threads sees a whole row or square, a first launch, whose Data is Absent, leaves the amax of each
// in Amaxes. Otherwise Amaxes is Absent.
template <class F, class D, class Data, class Scales, class Tensor, class Amaxes, class Shape> struct Store {
  using Code = typename F::Code;
  static constexpr Scope scope = F::scope;
  static constexpr int lanes = D::lanes;
  static constexpr bool has_amaxes = !same<Amaxes, Absent>,
                        has_tensor_scale = scope == Scope::tensor || F::rounding == Rounding::e4m3;
  static constexpr bool pools_lanes = D::finds_amax || scope == Scope::block,
                        pools_row = scope == Scope::row && !has_amaxes;

  alignas(8) Data data;
  alignas(8) Scales scales;
  alignas(8) float amax_floor;
  alignas(8) Tensor tensor;
  alignas(8) Amaxes amaxes;
  alignas(8) Shape shape;

  // What `fetch` loads from memory: the amax that has been found so far, and the caller's scale.
  struct Known {
    u32 amax;  // while it is being found this may be stale, which costs a needless atomic at worst
    decltype(Tensor::given.load(Row<i32>())) given;
  };

  template <class Index> static DEVICE Index block_of(Index column) {
    return F::block ? Index(u64(column) / F::block) : 0;
  }

  template <class L, class Index> DEVICE char* amax_address(const L& lane, Index row) const {
    if constexpr (scope == Scope::square)
      return amaxes.start(square_of(shape.split(row)), 4 * i64(block_of(lane.first)));
    else if constexpr (has_amaxes) return amaxes.start(shape.split(row));
    else return tensor.amax.start(Row<i32>());
  }

  template <class L, class Index> DEVICE Known fetch(const L& lane, Index row, bool exists) const {
    Known known = {0, tensor.given.load(Row<i32>())};
    if constexpr (!has_amaxes) known.amax = float_bits(tensor.amax.load(Row<i32>()).template get<float>());
    else if (!D::finds_amax && exists && lane.has(0)) known.amax = load_bits<4>(amax_address(lane, row)).word[0];
    return known;
  }

  template <class Index> DEVICE void prefetch_scale(Index row, Index column) const {
    prefetch_to_l2(scales.values.start(shape.split(row), i64(block_of(column)) * scales.values.column_stride()));
  }

  DEVICE Scale tensor_scale(const Known& known) const {
    float given = known.given.template get<float>();
    if constexpr (F::rounding == Rounding::e4m3) {
      float found = known.amax ? bits_float(known.amax) / (e2m1::largest * e4m3::largest) : 1;
      return {nvfp4_tensor_scale(Tensor::is_given ? given : found), 0};
    } else if constexpr (Tensor::is_given) {
      return {invertible(given), quick_reciprocal(invertible(given))};
    } else {
      return scale_for<Code, F::rounding>(known.amax, amax_floor);
    }
  }

  DEVICE Scale scale_of(u32 amax, const Known& known) const {
    if constexpr (F::rounding == Rounding::e4m3) return nvfp4_scale(amax, tensor_scale(known).value);
    else if constexpr (scope == Scope::tensor) return tensor_scale(known);
    else return scale_for<Code, F::rounding>(has_amaxes ? known.amax : amax, amax_floor);
  }

  template <class L, class Where, class Math>
  DEVICE void put_codes(const L& lane, const Where& where, const Math* values, float inverse) const {
    if constexpr (same<Code, e2m1>) {
      FloatPair pairs[L::size / 2];
      // The least scales are subnormal.
      auto code = [&](int i) { return multiply_unflushed(float(values[i]), inverse); };
      UNROLL for (int i = 0; i < L::size; i += 2) pairs[i / 2] = {code(i), code(i + 1)};
      data.store(lane.in_pairs(), where, pairs);
    } else {
      float codes[L::size];
      UNROLL for (int i = 0; i < L::size; ++i) codes[i] = float(values[i]) * inverse;
      data.store(lane, where, codes);
    }
  }

  // `put`, for a kernel that has already split the row's number into `where`. A row that is not live must be zeros.
  template <class L, class Where, class Index, class Math> DEVICE void put_at(const L& lane, const Where& where,
                                                                              Index row, const Math* values, u32 amax,
                                                                              const Known& known, bool is_live) const {
    bool leads = threadIdx.x % lanes == 0 && lane.has(0);
    if constexpr (D::finds_amax) {
      if (leads && amax > known.amax) raise_to(amax_address(lane, row), amax);
    }
    if constexpr (!same<Data, Absent>) {
      Scale scale = scale_of(amax, known);
      // Other rows may have made the scale NaN, and a padding row must stay zeros.
      if ((scope == Scope::tensor || scope == Scope::square) && !is_live) scale.inverse = 1;
      if (is_live || !D::keep_data) put_codes(lane, where, values, scale.inverse);
      if constexpr (has_tensor_scale) {
        if (row == 0 && lane.first == 0) tensor.result.store(Row<i32>(), tensor_scale(known).value);
      }
      if constexpr (scope != Scope::tensor) {
        if (scope == Scope::row ? lane.first != 0 : !leads) return;
        if (is_live || !D::keep_scale) scales.store(where, row, block_of(lane.first), scale.value);
        scales.pad(row, block_of(lane.first));
      }
    }
  }

  template <class L, class Index, class Math> DEVICE void put(const L& lane, Index row, const Math* values, u32 amax,
                                                              const Known& known, bool is_live = true) const {
    put_at(lane, shape.split(row), row, values, amax, known, is_live);
  }
};

// Stands in for a store that the launch does not have.
struct NoStore {
  static constexpr Scope scope = Scope::block;
  static constexpr bool pools_lanes = false, pools_row = false;
  struct Known {};

  template <class... Any> DEVICE Known fetch(const Any&...) const { return {}; }
  template <class... Any> DEVICE void prefetch_scale(const Any&...) const {}
  template <class... Any> DEVICE void put(const Any&...) const {}
};

// Combines the amaxes of the threads that share a scale. A scale per row needs shared memory, as reduce_row does.
template <class P, class S> DEVICE u32 shared_amax(const S&, u32 own) {
  if constexpr (S::pools_row) {
    if constexpr (P::row_spans_warps) block_barrier();  // another reduction may just have used that memory
    return reduce_row<P>(own, Larger());
  } else if constexpr (S::pools_lanes) {
    return reduce_lanes<S::lanes>(own, Larger());
  } else {
    return own;
  }
}
