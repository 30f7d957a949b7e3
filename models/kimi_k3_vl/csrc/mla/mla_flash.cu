// Causal flash attention over expanded keys and values, with the output gate.
//
// A block takes 128 queries of one head, and one split of the pass's keys. As in FlashAttention-3,
// a producer warp feeds two warpgroups, which take turns at the tensor cores (ping-pong), and each
// computes a tile's softmax under its own product of the tile before. Queries stay in registers.
//
// A block that does not see all of its queries' keys saves its softmax's state. The same block of
// the next pass resumes from it, and after the last pass `mla_merge` merges the splits.
#include "flash.cuh"

constexpr int kThreads = kConsumers + kWarpgroup, kStages = 2;
constexpr int kQueryDim = kHeadDim + kCacheRow - kLatent;
constexpr int kFreers = kConsumers + 32;
enum Barrier { kTurn = 1, kKeysFreed = kTurn + 2, kValuesFreed = kKeysFreed + kStages };

struct Arguments : Results {
  View<bf16, 3> q;
  float scale;  // It includes log2(e).
};

struct Shared {
  uint8_t keys[kStages][3][kTileSlabBytes], values[kStages][2][kTileSlabBytes];
  MBarrier has_keys[kStages], has_values[kStages];
};

// Keys run a tile ahead of values, which is the order in which the consumers free them.
__device__ void produce(const Arguments& a, const Item& item, Shared& shared) {
  const bool elected = threadIdx.x % 32 == 0;
  const int first = item.piece.first_tile + item.first_tile;
  for (int tile = 0; tile <= item.tiles; ++tile) {
    if (const int stage = tile % kStages; tile < item.tiles) {
      if (tile >= kStages) barrier_sync(kKeysFreed + stage, kFreers);
      if (MBarrier& landed = shared.has_keys[stage]; elected) {
        fence_refill();
        landed.expect(sizeof(shared.keys[0]));
        landed.bulk_load(shared.keys[stage], a.pass.slab(first + tile, 4 * item.head),
                         2 * kTileSlabBytes);
        landed.bulk_load(shared.keys[stage][2], a.pass.shared_keys(first + tile), kTileSlabBytes);
      }
      __syncwarp();
    }
    if (const int before = tile - 1, stage = before % kStages; before >= 0) {
      if (before >= kStages) barrier_sync(kValuesFreed + stage, kFreers);
      if (MBarrier& landed = shared.has_values[stage]; elected) {
        fence_refill();
        landed.expect(sizeof(shared.values[0]));
        landed.bulk_load(shared.values[stage], a.pass.slab(first + before, 4 * item.head + 2),
                         sizeof(shared.values[0]));
      }
      __syncwarp();
    }
  }
}

template <bool kWgmma>
__device__ void attend(const Arguments& a, const Item& item, Shared& shared, int group,
                       float4 (&sums)[kSums], OnlineSoftmax& softmax) {
  using Mma = Products<kWgmma>;
  const Piece& piece = item.piece;
  uint4 queries[kQueryDim / 16], weights[kTile / 16];
  float4 scores[kTile / 8];
#pragma unroll
  for (int i = 0; i < kQueryDim / 32; ++i) {
    auto load = [&](int query) {
      const int token = piece.first_token + min(query, piece.tokens - 1);
      return load16(a.q.at(token, item.head, 32 * i + threadIdx.x % 4 * 8));
    };
    const uint4 upper = load(item.query()), lower = load(item.query() + 8);
    queries[2 * i] = {upper.x, lower.x, upper.y, lower.y};
    queries[2 * i + 1] = {upper.z, lower.z, upper.w, lower.w};
  }
  pin_all(queries);
  // The block's first query sees this many keys from the split's start on.
  const int seen = piece.cached + item.first_query + 1 - piece.key_start - item.first_tile * kTile;

  auto await_keys = [&](int tile) {
    if (tile < item.tiles) shared.has_keys[tile % kStages].wait(tile / kStages);
  };
  auto start_scores = [&](int tile) {
    const auto keys = Slabs<kTileSlabBytes>::at(shared.keys[tile % kStages]);
    Mma::begin();
#pragma unroll
    for (int k = 0; k < kQueryDim / 16; ++k) Mma::multiply(scores, queries[k], keys.step(k), k > 0);
    Mma::commit();
  };
  auto start_sums = [&](int tile) {
    const auto values = Slabs<kTileSlabBytes, true>::at(shared.values[tile % kStages]);
    shared.has_values[tile % kStages].wait(tile / kStages);
    Mma::begin();
#pragma unroll
    for (int k = 0; k < kTile / 16; ++k) Mma::multiply(sums, weights[k], values.step(k));
    Mma::commit();
  };
  auto release = [&](int barrier, int tile) {
    if (tile + kStages < item.tiles) barrier_arrive(barrier + tile % kStages, kFreers);
  };
  auto weigh = [&](int tile) {
    pin_all(scores);
    release(kKeysFreed, tile);
    if (const int left = seen - tile * kTile; left < kTile) {
      const int visible = left + item.query() - item.first_query;
      mask_rows(scores, {visible, visible + 8});
    }
    const float2 factors = softmax.update(scores, a.scale);
    pin_all(scores);
    return factors;
  };
  auto prepare_sums = [&](float2 factors) {
#pragma unroll
    for (int k = 0; k < kTile / 16; ++k) {
      const float4 early = scores[2 * k], late = scores[2 * k + 1];
      weights[k] = {pack_bf16(early.x, early.y), pack_bf16(early.z, early.w),
                    pack_bf16(late.x, late.y), pack_bf16(late.z, late.w)};
    }
    scale_rows(sums, factors);
    pin_all(weights), pin_all(sums);
  };

  if (group == 1) barrier_arrive(kTurn, kConsumers);
  await_keys(0);
  start_scores(0);
  Mma::wait();
  prepare_sums(weigh(0));
  await_keys(1);
#pragma unroll 1
  for (int tile = 1; tile < item.tiles; ++tile) {
    barrier_sync(kTurn + group, kConsumers);
    start_scores(tile);
    start_sums(tile - 1);
    barrier_arrive(kTurn + 1 - group, kConsumers);
    Mma::template wait<1>();
    const float2 factors = weigh(tile);
    // This loop also stops ptxas from moving the next wait in front of the softmax.
    await_keys(tile + 1);
    Mma::wait();
    pin_all(sums), pin_all(scores);
    release(kValuesFreed, tile - 1);
    prepare_sums(factors);
  }
  start_sums(item.tiles - 1);
  Mma::wait();
  pin_all(sums);
  if (group == 0) barrier_sync(kTurn, kConsumers);  // This takes the last turn that was offered.
}

template <bool kWgmma>
__device__ void consume(const Arguments& a, const Item& item, Shared& shared, int group) {
  float4 sums[kSums] = {};
  OnlineSoftmax softmax;
  auto state = [&](int i) -> float4& { return a.states[blockIdx.x][i][threadIdx.x]; };
  if (item.piece.key_start) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] = state(i);
    softmax = reinterpret_cast<OnlineSoftmax&>(state(kSums));
  }
  if (item.tiles) attend<kWgmma>(a, item, shared, group, sums, softmax);
  if (item.piece.splits == 1 && is_last(item.piece)) return finish(a, item, sums, softmax, 0);
#pragma unroll
  for (int i = 0; i < kSums; ++i) state(i) = sums[i];
  reinterpret_cast<OnlineSoftmax&>(state(kSums)) = softmax;
}

template <bool kPortable>
__global__ void __launch_bounds__(kThreads, 1)
    mla_flash_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) uint8_t bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(bytes);
  const Item item(a.pass);
  if (threadIdx.x < kStages) shared.has_values[threadIdx.x].init();
  init_barriers(shared.has_keys);
  pdl_wait();
  pdl_launch_dependents();
  if (const int group = uniform(threadIdx.x / kWarpgroup); group == 2) {
    shrink_registers<24>();
    if (uniform(threadIdx.x / 32) == kConsumers / 32) produce(a, item, shared);
  } else {
    grow_registers<240>();
    consume<kHasWgmma && !kPortable>(a, item, shared, group);
  }
}

// `portable` takes the form that Blackwell runs, so that Hopper can test it.
void mla_flash(TensorView q, double scale, TensorView pieces, TensorView expanded,
               TensorView states, TensorView gate, TensorView out, MaybeTensor lse, bool portable,
               bool pdl) {
  const Results results(pieces, expanded, states, gate, out, lse);
  const Arguments a{results,
                    view<bf16>(q, "q", {results.out.size[0], results.pass.heads, kQueryDim}),
                    float(scale * M_LOG2E)};
  launch(portable ? mla_flash_kernel<true> : mla_flash_kernel<false>,
         {dim3(a.pass.blocks), kThreads, 1, sizeof(Shared)}, out.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(mla_flash, mla_flash);
