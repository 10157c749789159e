// What every activation kernel shares: the formula, the loads of one row, and the loops over a thread's rows.
// With a the gate and u the up, y = scale * f(min(a, limit)) * (clip(u) + offset). A function that `takes_up` gets
// both: y = scale * f(min(a, limit), clip(u) + offset).
//
// P is the struct that activation/operands.py generates. Beside what Tile needs, it has the arrays x, dy, bias, scale,
// mask and slab_mask, the functors `function` and `up_function`, and the numbers limit and offset. Each has a flag such
// as has_bias, which is false if it is Absent.
#pragma once
#include "common/live_rows.cuh"
#include "common/math.cuh"
#include "common/short_rows.cuh"
#include "common/transposed.cuh"
#include "kernels/parameters.cuh"

// Where the limit applies to the gate.
enum class Clamp { none, before_bias, after_bias, after_activation };

// The bias of the band's expert. A band that is all padding has no expert, and loads nothing.
template <class P> DEVICE auto load_bias(const P& p, const Tile<P>& tile) {
  Row<typename P::Index> expert = {tile.band.expert};
  decltype(p.bias.load(tile.lane, expert)) bias = {};
  if (tile.band.begin < tile.band.live_end) bias = p.bias.load(tile.lane, expert);
  return bias;
}

// What all rows of a band share.
template <class Bias, class Function, class UpFunction> struct BandInputs {
  Bias bias;
  Function function;
  UpFunction up_function;
};

template <class P> DEVICE auto band_inputs(const P& p, const Tile<P>& tile) {
  auto bias = load_bias(p, tile);
  auto function = for_band(p.function, tile);
  auto up_function = for_band(p.up_function, tile);
  return BandInputs<decltype(bias), decltype(function), decltype(up_function)>{bias, function, up_function};
}

// The two factors of one element of y, each a Curve or a Surface, and whether the clamps let a gradient through.
// A function that takes the up is the first factor alone, and the second is 1.
template <class P, class Gate, class Up> struct Factors {
  using Math = typename P::Math;
  Gate gate;
  Up up;
  bool gate_is_clamped, up_is_clamped;

  DEVICE Math product() const { return gate.value * up.value; }
  DEVICE Math by_gate() const { return gate.slope * up.value; }
  DEVICE Math by_up() const {
    if constexpr (P::takes_up) return gate.up_slope;
    else return gate.value * up.slope;
  }
};

// The Factors of the thread's ith column.
template <bool LargeAngles, class P, class X, class Band>
DEVICE auto factors(const P& p, const X& x, const Band& band, int i) {
  using Math = typename P::Math;
  Factors<P, decltype(band.function(i, Math())), decltype(band.up_function(i, Math()))> f = {{}, {1, 0}, false, false};
  auto clamp_gate = [&]([[maybe_unused]] Clamp position, [[maybe_unused]] Math& a) {
    if constexpr (P::has_limit) {
      if (P::clamp != position) return;
      f.gate_is_clamped = a > p.limit;
      a = nan_min(a, p.limit);
    }
  };
  Math a = x.template gate<Math>(i);
  clamp_gate(Clamp::before_bias, a);
  if constexpr (P::has_gate_bias) a += band.bias.template gate<Math>(i);
  clamp_gate(Clamp::after_bias, a);
  if constexpr (!P::takes_up) f.gate = band.function(i, a, Math(), LargeAngles);
  clamp_gate(Clamp::after_activation, f.gate.value);

  if constexpr (P::gated) {
    constexpr bool bias_comes_last = P::clamp == Clamp::before_bias;
    Math u = x.template up<Math>(i);
    if constexpr (P::has_up_bias && !bias_comes_last) u += band.bias.template up<Math>(i);
    if constexpr (P::has_limit) {
      f.up_is_clamped = magnitude(u) > p.limit;
      u = nan_max(nan_min(u, p.limit), -p.limit);
    }
    if constexpr (P::has_up_bias && bias_comes_last) u += band.bias.template up<Math>(i);
    auto up = band.up_function(i, u);
    if constexpr (P::has_offset) up.value += p.offset;
    if constexpr (P::takes_up) f.gate = band.function(i, a, up.value, LargeAngles);
    else f.up = up;
  }
  return f;
}

// The sine of a large angle needs a slow path. One test for all of a thread's columns is far cheaper than one each.
template <class P, class X, class Band>
DEVICE bool has_large_angle(const P& p, const Tile<P>& tile, const X& x, const Band& band) {
  bool found = false;
  UNROLL for (int i = 0; i < Tile<P>::size; ++i)
    found |= tile.lane.has(i) & factors<false>(p, x, band, i).gate.has_large_angle;
  return found;
}

// A thread's inputs from one row. The constructor issues the loads, and nothing waits for them until a value is used.
template <class P> struct RowInputs {
  using Math = typename P::Math;
  using Where = InWindow<decltype(P::outer.split(typename P::Index()))>;
  using Columns = typename Tile<P>::Columns;

  bool is_live;
  Where where;
  decltype(P::x.load(Columns(), Where())) x;
  decltype(P::dy.load(Columns(), Where())) dy;
  decltype(P::scale.load(Where())) scale;

  RowInputs() = default;

  // A padding row is never read.
  DEVICE RowInputs(const P& p, const Tile<P>& tile, typename P::Index row, int line = 0) {
    where = {p.outer.split(row), line};
    is_live = row < tile.band.live_end;
    if constexpr (P::has_slab_mask) is_live = is_live && p.slab_mask.is_live(row);
    if constexpr (P::has_mask) is_live = is_live && p.mask.load(where).template get<bool>();
    // If these were left undefined, the compiler would copy the previous row's registers, and wait for its loads.
    if constexpr (P::unrolls_rows) {
      x = {};
      dy = {};
      scale = {};
    }
    if (!is_live) return;
    x = p.x.load(tile.lane, where);
    dy = p.dy.load(tile.lane, where);
    scale = p.scale.load(where);
    tile.prefetch_after(row, p, p.x, p.dy);
  }

  DEVICE Math scaled(Math value) const {
    if constexpr (P::has_scale) return value * scale.template get<Math>();
    else return value;
  }
};

template <bool LargeAngles = false, class P, class Band>
DEVICE void compute_row(const P& p, const Tile<P>& tile, const RowInputs<P>& in, const Band& band,
                        typename P::Math* y) {
  if constexpr (!LargeAngles && decltype(band.function)::has_angles) {
    if (has_large_angle(p, tile, in.x, band)) return compute_row<true>(p, tile, in, band, y);
  }
  UNROLL for (int i = 0; i < Tile<P>::size; ++i) y[i] = in.scaled(factors<LargeAngles>(p, in.x, band, i).product());
}

// Like Tile::for_each_row, over the live rows alone. Once a thread has none left, it is given row p.rows.
template <class P, class Use> DEVICE void for_each_live_row(const P& p, const Tile<P>& tile, Use use) {
  using Index = typename P::Index;
  Index total = p.bands.template total<Index>(), down = Index(threadIdx.y), top = tile.band_number * Index(blockDim.y);
  Cursor<Index> cursor = {};
  Index next_row;
  auto fetch = [&](Index rank) {
    next_row = rank < total ? p.bands.row_of(rank, cursor) : Index(p.rows);
    return RowInputs<P>(p, tile, next_row);
  };
  constexpr bool per_expert = decltype(P::bands)::per_expert;
  Tile<P> of_expert = tile;
  if (per_expert) of_expert.band.live_end = 0;  // there is no expert yet, so nothing is loaded
  auto shared = band_inputs(p, of_expert);
  of_expert.band.live_end = tile.band.live_end;
  auto next = fetch(top + down);
  for (; top < total; top += tile.step) {
    auto current = next;
    Index row = next_row;
    of_expert.band.expert = cursor.group;
    next = fetch(top + down + tile.step);  // in flight during the arithmetic
    if constexpr (per_expert) use(row, current, band_inputs(p, of_expert));
    else use(row, current, shared);
  }
  block_barrier();  // the offsets' shared memory is free again
}

// For rows so wide that a block cannot load the next one early. Calls use(tile) for each of the block's live rows, with
// a tile whose band is that one row.
template <class P, class Use> DEVICE void for_each_live_band(const P& p, Tile<P> tile, Use use) {
  using Index = typename P::Index;
  Cursor<Index> cursor = {};
  KEEP_ROLLED for (Index rank = tile.band_number; rank < p.bands.template total<Index>(); rank += tile.step) {
    Index row = p.bands.row_of(rank, cursor);
    tile.band = {row, row + 1, row + 1, cursor.group};
    use(tile);
    block_barrier();  // the row's reduction has left shared memory
  }
}

// Like Tile::for_each_row, where some arrays pass through shared memory. The block goes down its band a window at a
// time, of which each thread takes P::turns rows. `use` may store into `results`.
template <class P, class Use, class... Results>
DEVICE void for_each_window(const P& p, const Tile<P>& tile, Use use, const Results&... results) {
  using Index = typename P::Index;
  constexpr int down = P::window / P::turns;
  auto band = band_inputs(p, tile);
  Index left = tile.lane.first - tile.lane.first % P::window_columns;
  KEEP_ROLLED for (Index top = tile.band.begin; top < tile.band.end; top += P::window) {
    Window<decltype(P::outer), Index> window = {p.outer, top, tile.band.live_end, left, tile.lane.width, P::has_ahead};
    RowInputs<P> rows[P::turns];
    auto load_the_others = [&] {
      UNROLL for (int turn = 0, line = threadIdx.y; turn < P::turns; ++turn, line += down)
        rows[turn] = RowInputs<P>(p, tile, top + line, line);
    };
    fill(p.x, window, [&] { fill(p.dy, window, load_the_others); });
    block_barrier();
    UNROLL for (int turn = 0; turn < P::turns; ++turn) use(top + rows[turn].where.line, rows[turn], band);
    block_barrier();
    window.end = tile.band.end;
    (drain(results, window), ...);
    if (!P::is_tall) break;
  }
  block_barrier();  // shared memory is free again
}

template <class P> using BandInputsOf =
    decltype(band_inputs(*static_cast<P*>(nullptr), *static_cast<Tile<P>*>(nullptr)));

// Calls use(row, its inputs, its band's inputs) for each of the thread's rows, by the rules of Tile::for_each_row.
// `results` are the arrays that `use` stores rows into, and that may pass through shared memory.
template <class P, class Use, class... Results>
DEVICE void for_each_input(const P& p, const Tile<P>& tile, Use use, const Results&... results) {
  using Index = typename P::Index;
  if constexpr (follows_live_rows<decltype(P::bands)> && P::loops) {
    for_each_live_row(p, tile, use);
  } else if constexpr (P::window > 0) {
    for_each_window(p, tile, use, results...);
  } else {
    auto band = band_inputs(p, tile);
    auto fetch = [&](Index row) { return RowInputs<P>(p, tile, row); };
    tile.for_each_row(fetch, [&](Index row, const RowInputs<P>& in) { use(row, in, band); });
  }
}

// Calls use(row, inputs, y) for each of the thread's rows, with y unrounded, and zero where the row is not live.
template <class P, class Use, class... Results>
DEVICE void for_each_result(const P& p, const Tile<P>& tile, Use use, const Results&... results) {
  for_each_input(
      p, tile,
      [&](typename P::Index row, const RowInputs<P>& in, const BandInputsOf<P>& band) {
        typename P::Math y[Tile<P>::size] = {};
        if (in.is_live) compute_row(p, tile, in, band, y);
        use(row, in, y);
      },
      results...);
}
