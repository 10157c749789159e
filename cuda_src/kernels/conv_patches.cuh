// An array [B, S, D] that is moved in patches: a run of tokens in each of a few adjacent channels.
// Vectors run along whichever axis is adjacent in memory. The patch lands in registers, so transposing it is free.
#pragma once
#include "common/matrix.cuh"

// The times at which a sequence has tokens. Unless Ragged, a run lies wholly inside them or wholly outside.
template <class Index, bool Ragged> struct Extent {
  Index start, stop;

  DEVICE bool has(Index t) const { return t >= start && t < stop; }
  DEVICE bool has(Index first, int i) const { return has(Ragged ? first + i : first); }
  DEVICE bool covers(Index first, int tokens) const { return has(first) && (!Ragged || first + tokens <= stop); }
  DEVICE bool cuts(Index first, int tokens) const { return Ragged && first < stop && first + tokens > start; }
};

// A patch as it was loaded, Vector elements to an instruction.
template <class T, bool AlongTime, int Vector, int Channels, int Tokens> struct Patch {
  Bits<Vector * sizeof(T)> bits[Channels * Tokens / Vector];

  static DEVICE int place(int channel, int i) { return AlongTime ? channel * Tokens + i : i * Channels + channel; }

  template <class Math> DEVICE Math get(int channel, int i) const {
    return decode<T, Math>(bits[place(channel, i) / Vector], place(channel, i) % Vector);
  }
};

// The array, whose offset and strides are in bytes. Access is the most elements that one aligned instruction can move.
template <class T, bool AlongTime, int Access> struct Patches {
  static constexpr int size = sizeof(T);
  char* base;
  i64 offset, batch_stride, time_stride, channel_stride;

  template <class Index> DEVICE Patches from(Index batch, Index channel) const {
    return {base + offset + batch * batch_stride + channel * channel_stride, 0, 0, time_stride, channel_stride};
  }

  template <class Index> DEVICE char* address(Index t, int channel, int i) const {
    if constexpr (AlongTime) return base + channel * channel_stride + i64(t) * size + i * size;
    else return base + t * time_stride + i * time_stride + channel * (Access > 1 ? size : channel_stride);
  }

  // Tokens outside the extent are 0.
  template <int Channels, int Tokens, class Index, class E> DEVICE auto load(Index t, const E& extent) const {
    constexpr int side = AlongTime ? Tokens : Channels, vector = Access < side ? Access : side;
    Patch<T, AlongTime, vector, Channels, Tokens> patch = {};
    if constexpr (!AlongTime) {
      UNROLL for (int i = 0; i < Tokens; ++i)
        UNROLL for (int c = 0; c < Channels; c += vector)
          if (extent.has(t, i)) patch.bits[patch.place(c, i) / vector] = load_bits<vector * size>(address(t, c, i));
    } else if (extent.covers(t, Tokens)) {
      UNROLL for (int c = 0; c < Channels; ++c)
        UNROLL for (int i = 0; i < Tokens; i += vector)
          patch.bits[patch.place(c, i) / vector] = load_bits<vector * size>(address(t, c, i));
    } else if (extent.cuts(t, Tokens)) {
      UNROLL for (int n = 0; n < Channels * Tokens; ++n) {
        Bits<size> one = {};
        if (extent.has(t, n % Tokens)) one = load_bits<size>(address(t, n / Tokens, n % Tokens));
        UNROLL for (int w = 0; w < (size + 3) / 4; ++w)
          patch.bits[n / vector].word[n % vector * size / 4 + w] |= one.word[w] << n % vector * size % 4 * 8;
      }
    }
    return patch;
  }

  template <int Channels, int Tokens, class Index, class E, class Math>
  DEVICE void store(Index t, const E& extent, const Math (&values)[Channels][Tokens]) const {
    constexpr int side = AlongTime ? Tokens : Channels, vector = Access < side ? Access : side;
    if constexpr (!AlongTime) {
      UNROLL for (int i = 0; i < Tokens; ++i) {
        Math row[Channels];
        UNROLL for (int c = 0; c < Channels; ++c) row[c] = values[c][i];
        UNROLL for (int c = 0; c < Channels; c += vector)
          if (extent.has(t, i)) store_bits(address(t, c, i), encode<T, vector>(row + c));
      }
    } else if (extent.covers(t, Tokens)) {
      UNROLL for (int c = 0; c < Channels; ++c)
        UNROLL for (int i = 0; i < Tokens; i += vector) store_bits(address(t, c, i), encode<T, vector>(values[c] + i));
    } else if (extent.cuts(t, Tokens)) {
      UNROLL for (int c = 0; c < Channels; ++c)
        UNROLL for (int i = 0; i < Tokens; ++i)
          if (extent.has(t, i)) store_value<T>(address(t, c, i), values[c][i]);
    }
  }
};

// Stands in for an array that the call does not have.
struct NoPatches {
  struct Zero {
    template <class Math> DEVICE Math get(int, int) const { return 0; }
  };

  template <class... Any> DEVICE NoPatches from(const Any&...) const { return {}; }
  template <int, int, class... Any> DEVICE Zero load(const Any&...) const { return {}; }
  template <class... Any> DEVICE void store(const Any&...) const {}
};
