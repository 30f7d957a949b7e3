// A pipeline of stages in shared memory. Every warp of the block either fills them or reads them.
//
// Stage s is freed through hardware barrier 1 + s. An mbarrier would need an arrival from every
// lane, which is slower, or one lane to stand for its warp, which racecheck cannot follow.
#pragma once

#include "cluster.cuh"

template <int kStages>
struct Pipeline {
  static_assert(kStages < 16);
  MBarrier filled[kStages];

  // Called by the whole block, with the arrivals that fill a stage.
  __device__ void init(int fills) {
    if (threadIdx.x < kStages) filled[threadIdx.x].init(fills);
    __syncthreads();
  }

  // A turn counts the stages since the start. A bulk copy into the stage needs `fence_refill`.
  __device__ MBarrier& acquire(unsigned turn) {
    if (turn >= kStages) {
      asm volatile("bar.sync %0, %1;" ::"r"(1 + turn % kStages), "r"(blockDim.x) : "memory");
    }
    return filled[turn % kStages];
  }

  // The fillers' last call, which leaves no barrier half reached.
  __device__ void drain(unsigned turns) {
    for (int i = 0; i < kStages; ++i) acquire(turns + i);
  }

  __device__ void wait(unsigned turn) { filled[turn % kStages].wait(turn / kStages); }

  __device__ void release(unsigned turn) {
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + turn % kStages), "r"(blockDim.x) : "memory");
  }
};
