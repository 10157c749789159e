// Quantises y or dx along its rows and down its columns in one pass. A block takes a square of 128 x 128 values of each
// part (parts.cuh), with 16 threads across and P::turns rows for each thread.
//
// Rows are stored as they are computed, and also parked in shared memory, as type P::Parked. Then each thread reads 16
// values down a column and hands them to the transposed store, which takes them for 16 columns of a row.
//
// A packet is 16 bytes of a thread's parked values. A plane is shared memory for one packet from each thread and row,
// and there are P::planes of them. Further packets wait in registers until a plane is free.
#pragma once
#include "kernels/producers.cuh"

// Finds a row's expert. Squares are not cut at the experts' borders as bands are, so one may hold several.
template <class Offsets> struct RowGroups {
  i64 experts, top_step;  // top_step: the largest power of two that is at most `experts`
  Offsets offsets;

  template <class Index> DEVICE Index offset(Index expert) const {
    return offsets.load(Row<Index>{expert}).template get<Index>();
  }

  // A row past the last group counts as the last expert's.
  template <class Index> DEVICE Index expert_of(Index row) const {
    Index expert = 0;
    KEEP_ROLLED for (Index step = Index(top_step); step; step >>= 1) {
      if (expert + step < Index(experts) && offset(expert + step) <= row) expert += step;
    }
    return expert;
  }
};

template <class P> struct Square {
  using Index = typename P::Index;
  using Math = typename P::Math;
  using Parked = typename P::Parked;
  static constexpr int side = 128, across = side / part_size, down = side / P::turns, warps = across * down / warp_size;
  static constexpr int per_packet = 16 / sizeof(Parked), part_packets = part_size / per_packet;
  static constexpr int packets = P::parts * part_packets;
  static constexpr int column_size = 16;  // the values that a thread takes from a column
  static_assert(warps <= across, "each warp needs a place in the plane");

  Index slab, top, left;  // top: the square's first row within its slab
  Bits<16> held[P::turns][packets];
  u32 amax[2] = {};  // of each part, where a format has a scale for the square

  // Where a packet is parked. `line` is its row in the square, and `place` its thread's threadIdx.x. The places are
  // permuted differently every 16 lines, so that a warp that reads down the columns meets all 32 banks.
  static DEVICE char* slot(int packet, u32 line, u32 place) {
    return shared_memory<char>() + 16 * ((packet % P::planes * side + line) * across + (place ^ line / column_size));
  }

  // Writing a few bytes of a sector is faster if the L2 cache has the rest of it. So each of the first 128 threads
  // prefetches the scale of one row and of one column.
  template <int Part> DEVICE void prefetch_scales(const P& p, const Tile<P>& tile) const {
    Index n = Index(threadIdx.y * across + threadIdx.x), width = Index(p.stored_width);
    if (n >= side) return;
    if constexpr (P::prefetches_row_scales) {
      Index row = tile.band.begin + n, column = stored_column<Part>(p, left);
      if (row < tile.band.end && column < width) row_store<Part>(p).prefetch_scale(row, column);
    }
    if constexpr (P::prefetches_column_scales) {
      Index column = stored_column<Part>(p, left + n);
      if (column < width && top < Index(p.bands.slab_rows))
        column_store<Part>(p).prefetch_scale(slab * width + column, top);
    }
  }

  DEVICE void park(int turn, int packet) const {
    store_shared(slot(packet, turn * down + threadIdx.y, threadIdx.x), held[turn][packet]);
  }

  // Keeps a row's values for later, and parks those that have a plane. With a scale per square, pool_amax needs the
  // shared memory first.
  DEVICE void hold(int turn, const Math (&values)[2][part_size]) {
    UNROLL for (int n = 0; n < packets; ++n) {
      held[turn][n] = encode<Parked, per_packet>(values[n / part_packets] + n % part_packets * per_packet);
      if (P::has_columns && !P::has_squares && n < P::planes) park(turn, n);
    }
  }

  DEVICE void unpack(int turn, float (&values)[2][part_size]) const {
    UNROLL for (int i = 0; i < P::parts * part_size; ++i)
      values[i / part_size][i % part_size] = decode<Parked, float>(held[turn][i / per_packet], i % per_packet);
  }

  // Gives every thread the square's amax. It uses the planes' memory, in which nothing is parked yet.
  DEVICE void pool_amax() {
    u32 thread = threadIdx.y * across + threadIdx.x, in_warp = thread % warp_size, *of_warp = shared_memory<u32>();
    UNROLL for (int part = 0; part < P::parts; ++part) {
      amax[part] = reduce_lanes<warp_size>(amax[part], Larger());
      if (in_warp == 0) of_warp[part * warps + thread / warp_size] = amax[part];
    }
    block_barrier();
    UNROLL for (int part = 0; part < P::parts; ++part)
      amax[part] = reduce_lanes<warps>(of_warp[part * warps + in_warp % warps], Larger());
  }

  // Stores the columns that one packet of each row holds. A warp takes one place at a time, and 8 of its threads go
  // down each 4-byte word of the packets there.
  template <int Packet> DEVICE void store_columns(const P& p) const {
    constexpr int part = Packet / part_packets, per_word = 4 / sizeof(Parked);
    const auto& store = column_store<part>(p);
    u32 thread = threadIdx.y * across + threadIdx.x, line = thread % 8 * column_size, word = thread / 8 % 4;
    Lane<Index, column_size, 1, column_size, P::ragged_columns> lane = {top + Index(line), Index(p.bands.slab_rows)};
    UNROLL for (int turn = 0; turn < across / warps; ++turn) {
      u32 place = turn * warps + thread / warp_size;
      Index in_square = Index(place * part_size + Packet % part_packets * per_packet + word * per_word);
      Index column = stored_column<part>(p, left + in_square), width = Index(p.stored_width),
            row = slab * width + column;
      decltype(store.fetch(lane, row, true)) known[per_word];
      UNROLL for (int n = 0; n < per_word; ++n) known[n] = store.fetch(lane, row + n, column + n < width);
      Bits<4> words[column_size];
      UNROLL for (int i = 0; i < column_size; ++i)
        words[i] = load_shared<4>(slot(Packet, line, place) + 16 * across * i + 4 * word);
      UNROLL for (int n = 0; n < per_word; ++n) {
        float values[column_size];
        UNROLL for (int i = 0; i < column_size; ++i) values[i] = decode<Parked, float>(words[i], n);
        u32 pooled = store.scope == Scope::square ? amax[part] : shared_amax<P>(store, amax_of(lane, values));
        if (column + n < width) store.put(lane, row + n, values, pooled, known[n]);
      }
    }
  }

  template <int Packet = 0> DEVICE void store_all_columns(const P& p) const {
    if constexpr (Packet % P::planes == 0) {
      if constexpr (Packet > 0 || P::has_squares) {
        block_barrier();  // the planes have been read
        UNROLL for (int n = Packet; n < lesser(Packet + P::planes, packets); ++n) {
          UNROLL for (int turn = 0; turn < P::turns; ++turn) park(turn, n);
        }
      }
      block_barrier();
    }
    store_columns<Packet>(p);
    if constexpr (Packet + 1 < packets) store_all_columns<Packet + 1>(p);
  }
};

template <class P> DEVICE void quantize_squares(const P& p) {
  using Index = typename P::Index;
  using S = Square<P>;
  typename P::Producer work(p);
  Tile<P>& tile = work.tile;
  S square;
  square.slab = tile.band.expert;
  square.top = tile.band.begin - square.slab * Index(p.bands.slab_rows), square.left = tile.number * S::side;
  if constexpr (P::has_groups) {
    tile.band.live_end = lesser(tile.band.live_end, p.groups.offset(Index(p.groups.experts)));
    tile.band.expert = 0;
  }

  auto row_at = [&](int turn) { return tile.band.begin + turn * S::down + Index(threadIdx.y); };
  RowInputs<P> in[P::turns];
  UNROLL for (int turn = 0; turn < P::turns_ahead; ++turn) in[turn] = RowInputs<P>(p, tile, row_at(turn));
  auto shared = band_inputs(p, tile);
  square.template prefetch_scales<0>(p, tile);
  if constexpr (P::parts > 1) square.template prefetch_scales<1>(p, tile);
  UNROLL for (int turn = 0; turn < P::turns; ++turn) {
    // With a plain `if` here, NVRTC 13.0 may leave the outer loop rolled, which puts `in` into slow local memory.
    UNROLL for (int next = P::turns_ahead; next < P::turns; ++next) {
      if (next == turn + P::turns_ahead) in[next] = RowInputs<P>(p, tile, row_at(next));
    }
    PartsOfRow<P> parts(p, tile, row_at(turn));
    typename P::Math values[2][part_size] = {};
    if constexpr (P::finds_experts) {
      tile.band.expert = p.groups.expert_of(parts.row);
      work.compute(parts.row, in[turn], band_inputs(p, tile), values[0], values[1]);
    } else {
      work.compute(parts.row, in[turn], shared, values[0], values[1]);
    }
    if constexpr (!P::rows_wait) parts.store(p, values, in[turn].is_live);
    if constexpr (P::has_squares) {
      UNROLL for (int part = 0; part < P::parts; ++part)
        square.amax[part] = greater(square.amax[part], amax_of(parts.columns[part], values[part]));
    }
    square.hold(turn, values);
  }

  if constexpr (P::has_squares) square.pool_amax();
  if constexpr (P::rows_wait) {  // their scale is the square's, so they could not be stored above
    UNROLL for (int turn = 0; turn < P::turns; ++turn) {
      float values[2][part_size];
      square.unpack(turn, values);
      PartsOfRow<P>(p, tile, row_at(turn)).put(p, values, square.amax, in[turn].is_live);
    }
  }
  if constexpr (P::has_columns) square.store_all_columns(p);
  if constexpr (P::sums_down) {
    block_barrier();  // shared memory is free again
    work.finish_band();
  }
}
