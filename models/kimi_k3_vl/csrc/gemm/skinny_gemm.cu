// A bf16 matrix times up to 128 tokens, whose epilogue pushes to the peers.
//
// The weights are the A operand, with 64 rows for each warpgroup, so the token tile is the N of a
// wgmma. Two more warps stream one operand each through a TMA pipeline, 64 columns a step. The
// weights' warp starts before the input is ready.
//
// A block that took few rows would read more input than weights. So the blocks of a cluster share
// their rows and divide the columns (split-K), and then add up each other's partial sums through
// distributed shared memory, in a fixed order.
#include "lamport.cuh"
#include "swizzled_operands.cuh"

constexpr int kMaxRows = 256, kMaxSplits = 8, kMaxPeers = 32;
// Stage s is freed through hardware barrier 1 + s, as in `pipeline.cuh`.
constexpr int kMaxStages = 15;
constexpr int kProducerThreads = 64;

struct Arguments {
  CUtensorMap weight, x;
  View<uint4, 2> out, outbox;
  View<int64_t, 1> offsets;
  int tokens, rows;  // A scatter's rows include the padding of its last shares.
  int pushed;        // This many leading vectors of a token's output go to the peers.
  int block_rows, steps, stages;
  int ahead, interval;  // This many steps' weights load early, one every so many clocks.
  int release_percent;
  bool fp32, scatter;
};

// One block's columns, on their way through shared memory. All stages of weights come first, and
// then all stages of input. Addresses are in the shared window.
template <int kTokens>
struct OperandPipeline {
  static constexpr int kInputBytes = kTokens * kRowBytes;
  const Arguments& a;
  const uint32_t weights;
  // Each stage has an mbarrier that completes when it is full. The one after the last completes
  // when the input is ready.
  const uint32_t filled, input_ready = filled + 8 * kMaxStages;
  const int weight_bytes = a.block_rows * kRowBytes;
  const uint32_t inputs = weights + a.stages * weight_bytes;
  const int first_step = blockIdx.x * a.steps / gridDim.x;
  const int steps = (blockIdx.x + 1) * a.steps / gridDim.x - first_step;
  const int stages = min(a.stages, steps);
  const int row = kept(blockIdx.y * a.block_rows), head = kept(blockIdx.z);

  __device__ void await_free(int slot) const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + slot), "r"(blockDim.x) : "memory");
  }

  __device__ void load_weights(int step, int slot) const {
    const uint32_t barrier = filled + 8 * slot;
    if (!is_elected()) return;
    expect_bytes(barrier, weight_bytes + kInputBytes);
    load_box<true>(weights + slot * weight_bytes, a.weight, first_step + step, row, head, barrier);
  }

  // Fills the pipeline, prefetches into L2, and then refills. A burst would queue the running
  // kernels' loads behind it, so this keeps to a pace until the input is ready.
  __device__ void produce_weights() const {
    const int ahead = min(a.ahead, steps);
    unsigned due = clock();
    bool ready = false;
#pragma unroll 1
    for (int step = 0; step < stages || (step < ahead && !ready);) {
      if (ready || __any_sync(kWholeWarp, int(unsigned(clock()) - due) >= 0)) {
        if (step < stages) {
          load_weights(step, step);
        } else if (is_elected()) {
          prefetch_box(a.weight, first_step + step, row, head);
        }
        ++step, due += a.interval;
      } else {
        __nanosleep(32);
      }
      ready = ready || __any_sync(kWholeWarp, has_completed(input_ready, 0));
    }
#pragma unroll 1
    for (int step = stages, slot = 0; step < steps; ++step) {
      await_free(slot);
      load_weights(step, slot);
      slot = slot + 1 == stages ? 0 : slot + 1;
    }
  }

  // A stage's input may land before the other warp has announced its bytes. The mbarrier's phase
  // cannot complete until then, since that announcement is its one arrival.
  __device__ void produce_inputs() const {
    if (is_elected()) prefetch_map(a.x);
    pdl_wait();
    if (is_elected()) expect_bytes(input_ready, 0);
#pragma unroll 1
    for (int step = 0, slot = 0; step < steps; ++step) {
      if (step >= stages) await_free(slot);
      if (is_elected()) {
        const uint32_t place = inputs + slot * kInputBytes;
        load_box<false>(place, a.x, first_step + step, 0, head, filled + 8 * slot);
      }
      slot = slot + 1 == stages ? 0 : slot + 1;
    }
  }

  // A warpgroup whose 64 rows pass the block's last reads whatever follows them in shared memory.
  // Those rows' sums are never used.
  __device__ void consume(float4 (&sums)[kTokens / 8]) const {
    const uint32_t own = weights + uniform(threadIdx.x / 128) * 64 * kRowBytes;
    const int release = a.release_percent * steps / 100;
    pdl_wait();
#pragma unroll 1
    for (int step = 0, slot = 0, phase = 0, before = 0; step < steps; ++step) {
      if (step == release) pdl_launch_dependents();
      await_phase(filled + 8 * slot, phase);
      start_product(sums, own + slot * weight_bytes, inputs + slot * kInputBytes);
      // One step's product stays in flight, so the stage that this frees is the one before.
      await_products<1>();
      if (step > 0 && step - 1 + stages < steps) {
        asm volatile("bar.arrive %0, %1;" ::"r"(1 + before), "r"(blockDim.x) : "memory");
      }
      before = slot;
      if (++slot == stages) slot = 0, phase ^= 1;
    }
    await_products<0>();
    for (float4& sum : sums) pin(sum);
  }
};

// A thread finishes four rows of every so many tokens, and the blocks of a cluster take the tokens
// in turn. In bf16, two neighbouring lanes hold one 16-byte vector and divide its peers.
//
// The constructor does all the index arithmetic, before the input is ready.
struct Epilogue {
  const Arguments& a;
  float* const partials;  // They are [tokens, pitch]. Four spare words avoid bank conflicts.
  const int pitch = (blockDim.x - kProducerThreads) / 2 + 4;
  const int lanes = a.fp32 ? 1 : 2, turn = threadIdx.x & (lanes - 1);
  int row, token, stride;
  bool broadcasts = false;
  uint4* place = nullptr;  // This is where token 0's vector goes.
  int64_t token_stride = 0;

  __device__ Epilogue(const Arguments& a, float* partials) : a(a), partials(partials) {
    const int quads = a.block_rows / 4, at_once = blockDim.x / quads, group = threadIdx.x / quads;
    row = threadIdx.x % quads * 4, stride = at_once * gridDim.x;
    const int matrix_row = blockIdx.y * a.block_rows + row;
    const int vector = (blockIdx.z * a.rows + matrix_row) >> (1 + lanes);
    token = group * gridDim.x + blockIdx.x;
    if (group == at_once || matrix_row >= a.rows) {
      token = a.tokens;
    } else if (vector >= a.pushed) {
      place = a.out.at(0, vector - a.pushed), token_stride = a.out.stride[0];
    } else {
      const int peer = vector / a.outbox.size[1];
      place = a.outbox.at(0, vector - peer * a.outbox.size[1]), token_stride = a.outbox.stride[0];
      if (a.scatter) place += *a.offsets.at(peer) / 16;
      broadcasts = !a.scatter;
    }
    row = kept(row), token = kept(token), stride = kept(stride), place = kept(place);
  }

  template <int kTiles>
  __device__ void store_partials(const float4 (&sums)[kTiles]) const {
    float* own =
        partials + threadIdx.x % 4 * 2 * pitch + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
#pragma unroll
    for (int i = 0; i < kTiles; ++i, own += 8 * pitch) {
      own[0] = sums[i].x, own[pitch] = sums[i].y;
      own[8] = sums[i].z, own[pitch + 8] = sums[i].w;
    }
  }

  __device__ float4 sum_over_cluster() const {
    const float* own = partials + token * pitch + row;
    if (gridDim.x == 1) return *reinterpret_cast<const float4*>(own);
    float4 parts[kMaxSplits], total{};
#pragma unroll
    for (int block = 0; block < kMaxSplits; ++block) {
      parts[block] = {};
      if (block < gridDim.x) {
        parts[block] = *static_cast<const float4*>(__cluster_map_shared_rank(own, block));
      }
    }
#pragma unroll
    for (const float4& v : parts) {
      total = {total.x + v.x, total.y + v.y, total.z + v.z, total.w + v.w};
    }
    return total;
  }

  __device__ void finish(const int64_t* offsets) {
#pragma unroll 1
    for (; __any_sync(kWholeWarp, token < a.tokens); token += stride) {
      const bool active = token < a.tokens;
      const float4 sum = active ? sum_over_cluster() : float4{};
      uint4 v = reinterpret_cast<const uint4&>(sum);
      if (!a.fp32) {
        const uint32_t low = pack_bf16(sum.x, sum.y), high = pack_bf16(sum.z, sum.w);
        const uint2 other{__shfl_xor_sync(kWholeWarp, low, 1),
                          __shfl_xor_sync(kWholeWarp, high, 1)};
        v = turn ? uint4{other.x, other.y, low, high} : uint4{low, high, other.x, other.y};
      }
      // A returned output loses the sign of a zero too, which spares it a path of its own.
      v = sendable(v);
      uint4* own = place + token * token_stride;
      if (active && broadcasts) {
#pragma unroll 1
        for (int first = turn; first < a.offsets.size[0]; first += 8 * lanes) {
          uint4* places[8];
#pragma unroll
          for (int i = 0; i < 8; ++i) places[i] = own + offsets[first + i * lanes];
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            if (first + i * lanes < a.offsets.size[0]) store_relaxed(places[i], v);
          }
        }
      } else if (active && turn == 0) {
        store_relaxed(own, v);
      }
    }
  }
};

template <int kTokens>
__global__ void __launch_bounds__(2 * kMaxRows + kProducerThreads, 1)
    skinny_gemm_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) float shared[];
  __shared__ MBarrier barriers[kMaxStages + 1];
  __shared__ int64_t offsets[kMaxPeers];  // They are counted in 16-byte vectors.
  if (a.release_percent < 0) pdl_launch_dependents();
  const int warp = uniform(threadIdx.x / 32), consumers = (blockDim.x - kProducerThreads) / 32;
  if (threadIdx.x % 32 < 4 && warp < 4) barriers[4 * warp + threadIdx.x % 32].init();
  const OperandPipeline<kTokens> pipeline{a, uniform(shared_address(shared)),
                                          uniform(shared_address(barriers))};
  __syncthreads();
  if (threadIdx.x < a.offsets.size[0]) offsets[threadIdx.x] = *a.offsets.at(threadIdx.x) / 16;
  Epilogue epilogue(a, shared);

  float4 sums[kTokens / 8] = {};
  if (warp < consumers) {
    pipeline.consume(sums);
  } else if (warp == consumers) {
    pipeline.produce_inputs();
  } else {
    pipeline.produce_weights();
    pdl_wait();
  }
  __syncthreads();  // The partial sums replace the pipeline.
  if (warp < consumers) epilogue.store_partials(sums);
  if (gridDim.x == 1) {
    __syncthreads();
  } else {
    // A fence that covers only shared memory is much cheaper than the barrier's own release.
    asm volatile(
        "fence.release.sync_restrict::shared::cta.cluster;"
        "barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
            : "memory");
  }
  epilogue.finish(offsets);
  // No block may exit while another still reads its shared memory.
  if (gridDim.x > 1)
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

void skinny_gemm(TensorView x, TensorView weight, MaybeTensor out, MaybeTensor outbox,
                 MaybeTensor offsets, bool scatter, int tile, int block_rows, int splits,
                 int pipeline_bytes, int l2_bytes, int pace, int release_percent, bool pdl) {
  const auto matrices = view<bf16>(weight, "weight", {-1, -1, -1});
  const int heads = matrices.size[0], rows = matrices.size[1], k = matrices.size[2];
  const auto inputs = view<bf16>(x, "x", {heads, -1, k});
  const int tokens = inputs.size[1];
  REQUIRE(rows % 8 == 0 && k % 8 == 0) << "the matrix must be whole 16-byte vectors both ways";
  REQUIRE(0 < tokens && tokens <= tile) << tokens << " tokens do not fit a tile of " << tile;
  REQUIRE(0 < block_rows && block_rows <= kMaxRows && block_rows % 8 == 0 && 0 < splits &&
          splits <= kMaxSplits && pace > 0)
      << "the tiling is not supported";
  REQUIRE(out.has_value() || outbox.has_value()) << "the product has nowhere to go";
  const DLDataType dtype = (out.has_value() ? out : outbox).value().dtype();

  Arguments a{make_operand_map(matrices, block_rows), make_operand_map(inputs, tile)};
  a.tokens = tokens, a.rows = rows, a.fp32 = dtype == dtype_of<float>(), a.scatter = scatter;
  const int each = a.fp32 ? 4 : 8;
  if (outbox.has_value()) {
    REQUIRE(outbox.value().dtype() == dtype) << "the outbox and the result differ in dtype";
    a.outbox = vectors_of(outbox.value(), "outbox", {-1, -1});
    a.offsets = view<int64_t>(offsets.value(), "offsets", {-1}, 8);
    REQUIRE(a.offsets.size[0] <= kMaxPeers) << "at most " << kMaxPeers << " peers are supported";
    a.pushed = a.outbox.size[1] * (scatter ? a.offsets.size[0] : 1);
    REQUIRE(tokens <= a.outbox.size[0] && (!scatter || (heads == 1 && rows <= a.pushed * each)))
        << "the rows do not fit the outbox";
    if (scatter) a.rows = a.pushed * each;
  }
  if (const int kept = heads * a.rows - a.pushed * each) {
    REQUIRE(kept > 0 && out.has_value()) << "the outputs do not match the matrix";
    a.out = vectors_of(out.value(), "out", {tokens, kept});
  }

  a.block_rows = block_rows, a.steps = ceil_div(k, kRowBytes / 2);
  splits = std::min(splits, a.steps);
  const int weight_bytes = block_rows * kRowBytes, stage_bytes = weight_bytes + tile * kRowBytes;
  // A stage is freed during the step after its own, so a refill needs two.
  a.stages =
      std::min(std::clamp(pipeline_bytes / stage_bytes, 2, kMaxStages), ceil_div(a.steps, splits));
  a.ahead = a.stages + l2_bytes / weight_bytes, a.interval = weight_bytes / pace;
  a.release_percent = release_percent;

  const int padded_rows = 64 * ceil_div(block_rows, 64);
  const int shared_bytes = std::max(
      {a.stages * stage_bytes, a.stages * weight_bytes + (padded_rows - block_rows) * kRowBytes,
       int(sizeof(float)) * tile * (padded_rows + 4)});
  const auto kernel = tile == 16    ? skinny_gemm_kernel<16>
                      : tile == 32  ? skinny_gemm_kernel<32>
                      : tile == 64  ? skinny_gemm_kernel<64>
                      : tile == 128 ? skinny_gemm_kernel<128>
                                    : nullptr;
  REQUIRE(kernel) << "there is no tile of " << tile << " tokens";
  const dim3 blocks(splits, ceil_div(a.rows, block_rows), heads);
  // Launches of one kernel differ in their shared memory, and a graph holds several of them. So the
  // kernel's limit, which `launch` sets to one launch's need, is otherwise kept at the maximum.
  auto allow_all = [&] {
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 226 << 10);
  };
  allow_all();
  launch(kernel, {blocks, 2 * padded_rows + kProducerThreads, splits, shared_bytes}, x.device(),
         pdl, a);
  allow_all();
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(skinny_gemm, skinny_gemm);
