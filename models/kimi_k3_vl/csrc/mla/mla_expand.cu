// Expands cached latents into each head's keys and values, straight from their pages.
//
// A block keeps one head's k_up or v_up in shared memory, and takes every n-th tile of tokens. A
// producer warp streams their pages, and two warpgroups multiply alternate ones, so that each
// stores its results under the other's products.
#include "expanded.cuh"
#include "fp8.cuh"

constexpr int kThreads = 2 * kWarpgroup + 32, kStages = 6, kTurns = 4;  // A turn is 128 columns.
constexpr int kFreed = 1, kFreers = kWarpgroup + 32;  // Each stage has a named barrier.

struct Arguments {
  CUtensorMap pages, k_up, v_up;
  Paging paging;
  Pass pass;
};

// Each warpgroup has its own mbarriers, so it never waits for a phase that is two ahead.
struct Shared {
  uint8_t weights[kLatent / kSlabColumns][2][kBoxBytes], stages[kStages][2][kBoxBytes];
  MBarrier has_weights, filled[2 * kTurns];
};

// This is one of a block's pages. A tile's second page may lie past the end, and have no rows.
struct Page {
  int tile, request, position, rows;

  __device__ Page(const Pass& pass, int count) : tile(blockIdx.y + count / 2 * gridDim.y) {
    const Piece& piece = pass.holding<&Piece::first_tile>(tile);
    const int first = piece.key_start + (tile - piece.first_tile) * kTile + count % 2 * kPageTokens;
    request = piece.request;
    rows = piece.key_stop - first;
    position = rows > 0 ? first : 0;
  }
};

template <class Element>
__device__ void produce(const Arguments& a, Shared& shared, int pages) {
  constexpr int kBoxes = sizeof(Element);
  const int lane = threadIdx.x % 32, head = blockIdx.x / 2;
  if (lane == 0) {
    shared.has_weights.expect(sizeof(shared.weights));
    for (int i = 0; i < 2 * kLatent / kSlabColumns; ++i) {
      void* place = shared.weights[i / 2][i % 2];
      if (blockIdx.x % 2) {
        load_slab(place, a.v_up, head * kHeadDim + i % 2 * 64, i / 2, shared.has_weights);
      } else {
        load_slab(place, a.k_up, head * kLatent + i / 2 * 64, i % 2, shared.has_weights);
      }
    }
  }
  int indices = 0, turn = 0;
  for (int count = 0; count < pages; ++count) {
    if (count % 32 == 0 && count + lane < pages) {  // The lanes look up 32 pages at once.
      const Page page(a.pass, count + lane);
      indices = a.paging.index(page.request, page.position);
    }
    if (count == 0) pdl_wait();
    const int index = __shfl_sync(kWholeWarp, indices, count % 32);
    for (int part = 0; part < kTurns; ++part, ++turn) {
      if (turn >= kStages) barrier_sync(kFreed + turn % kStages, kFreers);
      if (lane == 0) {
        MBarrier& filled = shared.filled[turn % (2 * kTurns)];
        fence_refill();
        filled.expect(kBoxes * kBoxBytes);
        for (int i = 0; i < kBoxes; ++i) {
          load_slab(shared.stages[turn % kStages][i], a.pages, index, kBoxes * part + i, filled);
        }
      }
      __syncwarp();
    }
  }
}

// Two threads copy a token's shared key, each 32 columns.
template <class Element>
__device__ void copy_shared_keys(const Arguments& a, const Page& page, int first_row) {
  const int row = threadIdx.x % kWarpgroup / 2, half = threadIdx.x % 2;
  uint4 v[4] = {};
  if (row < page.rows) {
    const auto* source =
        reinterpret_cast<Element*>(a.paging.row(page.request, page.position + row));
    for (int j = 0; j < 4; ++j) v[j] = load8(source + kLatent + 32 * half + 8 * j);
  }
  const uint4 permuted[] = {{v[0].x, v[1].x, v[2].x, v[3].x},
                            {v[0].y, v[1].y, v[2].y, v[3].y},
                            {v[0].z, v[1].z, v[2].z, v[3].z},
                            {v[0].w, v[1].w, v[2].w, v[3].w}};
  for (int t = 0; t < 4; ++t) {
    store16(a.pass.shared_keys(page.tile) + swizzled(first_row + row, 4 * half + t), permuted[t]);
  }
}

// Loads a lane's fragment of 16 columns, from a slab of FP8.
__device__ uint4 dequantize_fragment(const uint8_t* slab, int row, int step) {
  auto pair = [&](int lower, int later) {
    const uint8_t* place = slab + swizzled(row + 8 * lower, step) + 8 * later + threadIdx.x % 4 * 2;
    return dequantize<0, 1>(*reinterpret_cast<const uint16_t*>(place));
  };
  return {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)};
}

// k_up has a row for each latent column, and v_up one for each value.
template <class Element, bool kWgmma, bool kKeys>
__device__ void consume(const Arguments& a, Shared& shared, int pages, int group) {
  using Mma = Products<kWgmma>;
  using Weights = Slabs<kKeys ? kBoxBytes : 2 * kBoxBytes, kKeys>;
  const int row = upper_row();
  auto release = [&](int turn) {
    if (turn + kStages < kTurns * pages) barrier_arrive(kFreed + turn % kStages, kFreers);
  };
  pdl_wait();
  shared.has_weights.wait(0);
  for (int count = group; count < pages; count += 2) {
    float4 sums[kHeadDim / 8];
    // An opaque zero stops the compiler from hoisting all the weights' addresses into registers.
    const uint8_t* matrix = shared.weights[0][0] + (kWgmma ? 0 : uniform(0 * count));
    auto weights = [&](int k) { return Weights::at(matrix + k / 4 * 2 * kBoxBytes).step(k % 4); };
#pragma unroll
    for (int part = 0; part < kTurns; ++part) {
      const int turn = kTurns * count + part;
      const uint8_t* stage = shared.stages[turn % kStages][0];
      shared.filled[kTurns * group + part].wait(count / 2);
      if constexpr (sizeof(Element) == 2) {
        Mma::begin();
#pragma unroll
        for (int k = 0; k < 8; ++k) {
          Mma::multiply_shared(sums, Slabs<kBoxBytes>::at(stage).step(k), weights(8 * part + k),
                               part + k);
        }
        Mma::commit();
        Mma::template wait<1>();
      } else {
        uint4 latents[8];
#pragma unroll
        for (int k = 0; k < 8; ++k) latents[k] = dequantize_fragment(stage, row, k);
        pin_all(latents);
        Mma::begin();
#pragma unroll
        for (int k = 0; k < 8; ++k)
          Mma::multiply(sums, latents[k], weights(8 * part + k), part + k);
        Mma::commit();
        Mma::wait();
      }
      if (part) release(turn - 1);
    }
    Mma::wait();
    pin_all(sums);
    release(kTurns * count + kTurns - 1);

    const Page page(a.pass, count);
    uint8_t* out = a.pass.slab(page.tile, 2 * blockIdx.x);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int lower = i / 4, quarter = i % 4, token = row + 8 * lower;
      const int place = swizzled(group * kPageTokens + token, quarter % 2 * 4 + threadIdx.x % 4);
      const uint4 v = token < page.rows ? pack_row(sums + 4 * quarter, lower) : uint4{};
      store16(out + quarter / 2 * kTileSlabBytes + place, v);
    }
    if (count / 2 % gridDim.x == blockIdx.x)
      copy_shared_keys<Element>(a, page, group * kPageTokens);
  }
}

template <class Element, bool kPortable>
__global__ void __launch_bounds__(kThreads, 1)
    mla_expand_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) uint8_t bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(bytes);
  pdl_launch_dependents();
  if (threadIdx.x == 0) shared.has_weights.init();
  init_barriers(shared.filled);

  constexpr bool kWgmma = kHasWgmma && !kPortable;
  const int pages = 2 * ceil_div(a.pass.tiles - blockIdx.y, gridDim.y);
  if (const int group = uniform(threadIdx.x / kWarpgroup); group == 2) {
    produce<Element>(a, shared, pages);
  } else if (blockIdx.x % 2) {
    consume<Element, kWgmma, false>(a, shared, pages, group);
  } else {
    consume<Element, kWgmma, true>(a, shared, pages, group);
  }
}

// `portable` takes the form that Blackwell runs, so that Hopper can test it.
void mla_expand(TensorView k_up, TensorView v_up, TensorView pages, int page_offset,
                TensorView page_table, TensorView pieces, TensorView expanded, int multiprocessors,
                bool portable, bool pdl) {
  const int heads = k_up.size(0);
  REQUIRE(k_up.IsContiguous() && v_up.IsContiguous()) << "k_up and v_up must be contiguous";
  bf16* keys = view<bf16>(k_up, "k_up", {heads, kLatent, kHeadDim}).data;
  bf16* values = view<bf16>(v_up, "v_up", {heads, kHeadDim, kLatent}).data;
  const Paging paging(pages, page_offset, page_table, -1);
  const Arguments a{make_slab_map(paging), make_slab_map(keys, heads * kLatent, 2 * kHeadDim),
                    make_slab_map(values, heads * kHeadDim, 2 * kLatent), paging,
                    Pass(pieces, expanded, heads)};
  void (*kernels[2][2])(Arguments) = {
      {mla_expand_kernel<bf16, false>, mla_expand_kernel<bf16, true>},
      {mla_expand_kernel<e4m3, false>, mla_expand_kernel<e4m3, true>}};
  const dim3 blocks(2 * heads, std::clamp(multiprocessors / (2 * heads), 1, a.pass.tiles));
  launch(kernels[paging.is_fp8()][portable], {blocks, kThreads, 1, sizeof(Shared)},
         expanded.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(mla_expand, mla_expand);
