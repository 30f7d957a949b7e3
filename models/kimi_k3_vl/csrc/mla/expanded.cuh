// What the two kernels of expanded attention share: a pass's pieces, and its keys and values.
//
// Those are kept in tiles of 128 tokens, as the slabs that `mla_flash` copies unchanged: two of
// keys and two of values for each head, and then the shared keys. Tokens past the end are zeros.
//
// Within each 32 columns, pair 4j + t is stored as pair 4t + j. The pairs that a lane holds in four
// mma tiles are then one 16-byte vector. That goes for the queries and the output too, which stay
// in their own order, since the permutation is its own inverse.
#pragma once

#include "warpgroup.cuh"

constexpr int kTile = 128, kTileSlabBytes = kTile * kSlabRowBytes;

// Packs four of a lane's mma tiles as that vector, for its upper or its lower row.
__device__ inline uint4 pack_row(const float4* c, bool lower) {
  auto pair = [&](float4 v) { return lower ? pack_bf16(v.z, v.w) : pack_bf16(v.x, v.y); };
  return {pair(c[0]), pair(c[1]), pair(c[2]), pair(c[3])};
}

// A piece pairs a request's new tokens with a span of its keys, which starts on a whole tile.
struct Piece {
  int request, first_token, tokens, cached, length, key_start, key_stop, splits;
  int first_tile, first_block;
};

// `table` is a CPU tensor with a row for each piece, which holds its first eight fields.
struct Pass {
  uint8_t* expanded;
  int count, heads, tiles = 0, blocks = 0;
  Piece pieces[kMaxContexts];

  Pass(TensorView table, TensorView scratch, int heads) : count(table.size(0)), heads(heads) {
    REQUIRE(table.device().device_type == kDLCPU && table.dtype() == dtype_of<int>() &&
            table.IsContiguous() && table.size(1) == 8 && count <= kMaxContexts)
        << "pieces must be at most " << kMaxContexts << " rows of eight int32 on the CPU";
    for (int i = 0; i < count; ++i) {
      const int* row = static_cast<const int*>(table.data_ptr()) + 8 * i;
      const Piece& piece = pieces[i] = {row[0], row[1], row[2], row[3], row[4],
                                        row[5], row[6], row[7], tiles,  blocks};
      tiles += ceil_div(piece.key_stop - piece.key_start, kTile);
      blocks += ceil_div(piece.tokens, kTile) * heads * piece.splits;
    }
    const auto slabs = view<bf16>(scratch, "expanded", {-1, 4 * heads + 1, kTile, kSlabColumns});
    REQUIRE(scratch.IsContiguous() && tiles <= slabs.size[0]) << "the keys do not fit the scratch";
    expanded = reinterpret_cast<uint8_t*>(slabs.data);
  }

  // Finds the piece that holds a tile or a block.
  template <int Piece::* kFirst>
  __device__ const Piece& holding(int index) const {
    int i = 0;
    while (i + 1 < count && pieces[i + 1].*kFirst <= index) ++i;
    return pieces[i];
  }

  __device__ uint8_t* slab(int tile, int index) const {
    return expanded + (int64_t(tile) * (4 * heads + 1) + index) * kTileSlabBytes;
  }

  __device__ uint8_t* shared_keys(int tile) const { return slab(tile, 4 * heads); }
};
