// What `mla_flash` and `mla_merge` share: a block's work, its saved state, and the gated output.
#pragma once

#include "expanded.cuh"
#include "fp8.cuh"
#include "softmax.cuh"

constexpr int kConsumers = 2 * kWarpgroup, kSums = kHeadDim / 8;

struct Results {
  // Each block has a state, which holds every thread's sums and then its softmax.
  using State = float4[kSums + 1][kConsumers];

  View<bf16, 2> out, gate;
  View<float, 2> lse;  // It may be absent.
  State* states;
  Pass pass;

  Results(TensorView pieces, TensorView expanded, TensorView saved, TensorView gates,
          TensorView heads, MaybeTensor log_sums)
      : out(view<bf16>(heads, "out", {-1, -1})),
        gate(view<bf16>(gates, "gate", {out.size[0], out.size[1]})),
        lse(log_sums.has_value()
                ? view<float>(log_sums.value(), "lse", {out.size[0], out.size[1] / kHeadDim}, 4)
                : View<float, 2>{}),
        states(
            reinterpret_cast<State*>(view<float>(saved, "states", {-1, sizeof(State) / 4}).data)),
        pass(pieces, expanded, out.size[1] / kHeadDim) {
    REQUIRE(saved.IsContiguous() && saved.size(0) >= pass.blocks) << "each block needs a state";
  }
};

// This is a block's work. Later queries see more keys, so their blocks start first.
struct Item {
  const Piece& piece;
  int blocks_a_split, split, head, first_query, first_tile, tiles;

  __device__ Item(const Pass& pass) : piece(pass.holding<&Piece::first_block>(blockIdx.x)) {
    const int local = blockIdx.x - piece.first_block, query_tiles = ceil_div(piece.tokens, kTile);
    blocks_a_split = query_tiles * pass.heads;
    split = local / blocks_a_split;
    head = local % pass.heads;
    first_query = (query_tiles - 1 - local % blocks_a_split / pass.heads) * kTile;
    const int stop = min(piece.key_stop, piece.cached + first_query + kTile);
    const int all = ceil_div(max(0, stop - piece.key_start), kTile);
    first_tile = all * split / piece.splits;
    tiles = all * (split + 1) / piece.splits - first_tile;
  }

  // Returns the upper of this thread's two queries.
  __device__ int query() const { return first_query + threadIdx.x / kWarpgroup * 64 + upper_row(); }
};

__host__ __device__ inline bool is_last(const Piece& piece) {
  return piece.key_stop == piece.length;
}

// Multiplies eight values by the sigmoids of their gates, which are rounded first.
__device__ inline uint4 gated(uint4 values, Float8 gates) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float denominator = 1 + fast_exp2(-float(M_LOG2E) * gates.x[i]);
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(gates.x[i]) : "f"(denominator));
  }
  const uint4 sigmoids = gates.packed();
  return {multiply_pairs(values.x, sigmoids.x), multiply_pairs(values.y, sigmoids.y),
          multiply_pairs(values.z, sigmoids.z), multiply_pairs(values.w, sigmoids.w)};
}

// Normalises, gates and stores a thread's tiles of sums, from `first_column` on.
template <int kTiles>
__device__ void finish(const Results& a, const Item& item, float4 (&sums)[kTiles],
                       const OnlineSoftmax& softmax, int first_column) {
  const float2 totals = softmax.row_sums();
  scale_rows(sums, {__fdividef(1, totals.x), __fdividef(1, totals.y)});
  const bool lower = threadIdx.x % 4;
  const int own = item.query() + 8 * lower;
  if (a.lse.data && !first_column && threadIdx.x % 4 < 2 && own < item.piece.tokens) {
    const float lse = lower ? softmax.max.y + __log2f(totals.y) : softmax.max.x + __log2f(totals.x);
    *a.lse.at(item.piece.first_token + own, item.head) = lse * float(M_LN2);
  }
  const int column = item.head * kHeadDim + first_column + threadIdx.x % 4 * 8;
  uint4 gates[2][kTiles / 4];
#pragma unroll
  for (int i = 0; i < kTiles / 2; ++i) {
    const int query = min(item.query() + i % 2 * 8, item.piece.tokens - 1);
    gates[i % 2][i / 2] = load16(a.gate.at(item.piece.first_token + query, column + i / 2 * 32));
  }
#pragma unroll
  for (int i = 0; i < kTiles / 2; ++i) {
    const int query = item.query() + i % 2 * 8;
    const uint4 x = gated(pack_row(sums + i / 2 * 4, i % 2), gates[i % 2][i / 2]);
    if (query < item.piece.tokens) {
      store16(a.out.at(item.piece.first_token + query, column + i / 2 * 32), x);
    }
  }
}
