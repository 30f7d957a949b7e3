// The mbarrier, stores to distributed shared memory, and reductions over a thread block cluster.
#pragma once

#include "common.cuh"

__device__ inline uint32_t shared_address(const void* place) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(place));
}

// This proxy fence must come between a stage's reads and the bulk copy that overwrites it. A
// barrier alone lets a warp pass with a read still queued, which the copy engine can overtake.
// racecheck does not see that.
__device__ inline void fence_refill() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// An mbarrier that completes a phase when the bytes that one thread announced have landed. A
// store to another block signals it without the fence that a cluster barrier would cost.
struct MBarrier {
  uint64_t state;

  __device__ void init(int arrivals = 1) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ void expect(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  __device__ void wait(int phase) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "  @!done bra again; }" ::"r"(shared_address(this)),
        "r"(phase & 1)
        : "memory");
  }

  // Stores into `block`'s copy of `place`, and signals its copy of this mbarrier.
  __device__ void send(int block, float* place, float x) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(
                     in_block(place, block)),
                 "f"(x), "r"(in_block(this, block))
                 : "memory");
  }

  __device__ void send(int block, float4* place, float4 v) {
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
        "[%5];" ::"r"(in_block(place, block)),
        "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(in_block(this, block))
        : "memory");
  }

  __device__ void bulk_load(void* place, const void* source, int bytes) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(shared_address(place)),
        "l"(source), "r"(bytes), "r"(shared_address(this))
        : "memory");
  }

  // Weights are read once, so this marks them evict-first in L2.
  __device__ void bulk_load_once(void* place, const void* source, int bytes) {
    asm volatile(
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1], %2, [%3], policy; }" ::"r"(shared_address(place)),
        "l"(source), "r"(bytes), "r"(shared_address(this))
        : "memory");
  }

 private:
  __device__ static uint32_t in_block(const void* place, int block) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(shared_address(place)), "r"(block));
    return address;
  }
};

// No block may send before every block's mbarriers exist. Blocks along x are one cluster.
template <int kCount>
__device__ inline void init_barriers(MBarrier (&barriers)[kCount]) {
  if (threadIdx.x == 0) {
    for (MBarrier& barrier : barriers) barrier.init();
  }
  __syncthreads();
  if (__clusterSizeInBlocks() > 1) {
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  }
}

// Sums over a row of bf16 that one cluster holds, with a 16-byte vector in each thread. The rows
// lie along the grid's y.
class ClusterReduce {
 public:
  static constexpr int kMaxCluster = 8, kMaxWidth = 16384, kMaxQuads = 2;

  // Takes the smallest blocks of which `blocks` cover `width`, up to 1,024 threads each.
  static Grid grid(int width, int rows, int blocks = kMaxCluster) {
    REQUIRE(width % 8 == 0 && width <= kMaxWidth) << "a row of " << width << " is not supported";
    const int warps = ceil_div(width, 8 * 32), each = std::min(32, ceil_div(warps, blocks));
    const int cluster = ceil_div(warps, each);
    const int bytes = 2 * kMaxQuads * cluster * each * sizeof(float4);
    return {dim3(cluster, std::min(rows, 65535)), 32 * each, cluster, bytes};
  }

  __device__ static int first_column() { return 8 * (blockIdx.x * blockDim.x + threadIdx.x); }

  const int column = first_column();

  __device__ ClusterReduce() {
    __shared__ MBarrier barriers[2];
    init_barriers(barriers);
    barriers_ = barriers;
  }

  // Every thread gets the row's sums, with the same bits. Rounds alternate between two buffers:
  // a warp sends round n + 2 only after all warps have sent n + 1, and so have read n.
  template <int kQuads>
  __device__ void sum(float4 (&values)[kQuads]) {
    static_assert(kQuads <= kMaxQuads);
    extern __shared__ float4 buffers[];
    const int lane = threadIdx.x % 32, warps = gridDim.x * blockDim.x / 32, warp = column / 256;
    float4* slots = buffers + round_ % 2 * kMaxQuads * warps;
    MBarrier& barrier = barriers_[round_ % 2];
    for (int i = 0; i < kQuads; ++i) {
      const float4 partial = over_lanes(values[i]);
      if (gridDim.x == 1) {
        if (lane == 0) slots[i * warps + warp] = partial;
      } else if (lane < gridDim.x) {
        barrier.send(lane, &slots[i * warps + warp], partial);
      }
    }
    if (gridDim.x == 1) {
      __syncthreads();
    } else {
      if (threadIdx.x == 0) barrier.expect(kQuads * warps * sizeof(float4));
      barrier.wait(round_ / 2);
    }
    for (int i = 0; i < kQuads; ++i) {
      const float4 a = lane < warps ? slots[i * warps + lane] : float4{};
      const float4 b = lane + 32 < warps ? slots[i * warps + lane + 32] : float4{};
      values[i] = over_lanes({a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w});
    }
    ++round_;
  }

  __device__ float sum(float x) {
    float4 values[1] = {{x}};
    sum(values);
    return values[0].x;
  }

 private:
  __device__ static float4 over_lanes(float4 v) {
    return {lane_sum(v.x), lane_sum(v.y), lane_sum(v.z), lane_sum(v.w)};
  }

  MBarrier* barriers_;
  int round_ = 0;
};
