// A ring of stages in shared memory, between warps that fill them and warps that read them.
#pragma once

#include "cluster.cuh"

template <int kStages>
struct Ring {
  Doorbell filled[kStages], freed[kStages];

  // Called by the whole block, with the arrivals that fill a stage and the warps that read it.
  __device__ void open(int fills, int readers) {
    if (threadIdx.x < kStages) {
      init(filled[threadIdx.x], fills);
      init(freed[threadIdx.x], readers);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncthreads();
  }

  // A turn counts the stages since the start.
  __device__ Doorbell& claim(unsigned turn) {
    freed[turn % kStages].wait(turn / kStages + 1);
    return filled[turn % kStages];
  }

  __device__ void await(unsigned turn) { filled[turn % kStages].wait(turn / kStages); }

  __device__ void release(unsigned turn) {
    __syncwarp();
    if (threadIdx.x % 32) return;
    asm volatile(
        "mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&freed[turn % kStages]))
        : "memory");
  }

 private:
  __device__ static void init(Doorbell& bell, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&bell)),
                 "r"(arrivals)
                 : "memory");
  }
};
