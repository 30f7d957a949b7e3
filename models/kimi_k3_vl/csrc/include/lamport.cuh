// One-shot exchanges through Lamport buffers in peer memory.
//
// A producer stores its rows into every peer's inbox. A consumer spins on its own inbox until no
// word is the sentinel, and then writes the sentinel back. No launch both pushes and waits for the
// same exchange.
//
// Why this is correct across GPUs, which no test on one GPU can show:
//
// 1. Every word is its own flag. Both sides use relaxed system-scope accesses, so a word is read
//    whole, and nothing else that the producer wrote is relied on. That needs no fence.
// 2. A consumer's sentinel must not overwrite the next use's data. Each buffer's uses are separated
//    by another exchange, in which this rank pushes from a later kernel, after awaiting the end of
//    the consumer. A peer pushes here again only after it has read that push. Sentinels are
//    stores to this GPU's own memory, so a kernel's end has put them in this GPU's L2, which is
//    where a peer's later stores to that memory land too. This step rests on that property of the
//    hardware: PTX's model promises only device scope at `griddepcontrol.wait`.
// 3. Every rank adds the parts in rank order, so all get the same bits.
#pragma once

#include <cassert>

#include "common.cuh"

constexpr uint32_t kSentinel = 0x80000000;

__device__ inline void store_relaxed(uint4* place, uint4 v) {
  asm volatile("st.relaxed.sys.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(place), "r"(v.x),
               "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

__device__ inline void store_sentinel(uint4* place) {
  store_relaxed(place, {kSentinel, kSentinel, kSentinel, kSentinel});
}

// Data that equals the sentinel is a negative zero, and is sent as zero.
__device__ inline uint4 sendable(uint4 v) {
  auto word = [](uint32_t x) { return x == kSentinel ? 0 : x; };
  return {word(v.x), word(v.y), word(v.z), word(v.w)};
}

// Views a bf16 or float32 tensor as 16-byte vectors.
template <int kAxes>
View<uint4, kAxes> vectors_of(TensorView tensor, const char* name, const int (&shape)[kAxes]) {
  auto convert = [&](auto typed) {
    constexpr int kPerVector = 16 / sizeof(*typed.data);
    REQUIRE(typed.size[kAxes - 1] % kPerVector == 0) << name << " must be whole 16-byte vectors";
    View<uint4, kAxes> result{reinterpret_cast<uint4*>(typed.data)};
    for (int axis = 0; axis < kAxes; ++axis) {
      const bool last = axis == kAxes - 1;
      result.size[axis] = last ? typed.size[axis] / kPerVector : typed.size[axis];
      result.stride[axis] = last ? 1 : typed.stride[axis] / kPerVector;
    }
    return result;
  };
  if (tensor.dtype() == dtype_of<float>()) return convert(view<float>(tensor, name, shape));
  return convert(view<bf16>(tensor, name, shape));
}

struct Inbox {
  View<uint4, 3> parts;  // [tokens, ranks, vectors]
  int timeout_ms;        // It is 0 if the predecessor wrote all of the parts.

  template <class T>
  static Inbox of(TensorView tensor, int timeout_ms, int tokens = -1, int width = -1) {
    view<T>(tensor, "inbox", {tokens, -1, width});
    return {vectors_of(tensor, "inbox", {-1, -1, -1}), timeout_ms};
  }

  __host__ __device__ int tokens() const { return parts.size[0]; }
  __host__ __device__ int ranks() const { return parts.size[1]; }
  __host__ __device__ int vectors() const { return parts.size[2]; }

  // A consumer calls this first. One that polls need not await its predecessor until it writes.
  __device__ void open() const {
    if (!timeout_ms) pdl_wait();
    pdl_launch_dependents();
  }

  // Loads a vector once, whether or not it has arrived.
  __device__ static uint4 load(const uint4* place) {
    uint4 v;
    asm volatile("ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(place)
                 : "memory");
    return v;
  }

  __device__ bool pending(uint4 v) const {
    return (timeout_ms != 0) &
           ((v.x == kSentinel) | (v.y == kSentinel) | (v.z == kSentinel) | (v.w == kSentinel));
  }

  // Spins until a vector has arrived.
  __device__ uint4 read(const uint4* place) const {
    uint4 v = load(place);
#pragma unroll 1
    for (Deadline deadline{timeout_ms}; pending(v); deadline.check()) v = load(place);
    return v;
  }

  __device__ uint4 read(int token, int rank, int vector) const {
    return read(parts.at(token, rank, vector));
  }

  __device__ uint4 take(int token, int rank, int vector) const {
    const uint4 v = read(token, rank, vector);
    if (timeout_ms) store_sentinel(parts.at(token, rank, vector));
    return v;
  }

  // Sums bf16 parts over the ranks, with `kBatch` loads in flight. `reset` must follow.
  template <int kBatch = 16>
  __device__ Float8 sum(int token, int vector) const {
    if (ranks() == 1) return read(token, 0, vector);
    const uint4* place = parts.at(token, 0, vector);
    await_pushes(token, vector);
    Float8 total;
    int left = ranks();
    add_batches<kBatch>(total, place, left);
    if constexpr (kBatch > 8) add_batches<8>(total, place, left);
    if constexpr (kBatch > 1) add_batches<1>(total, place, left);
    return total.packed();
  }

  __device__ void reset(int token, int vector) const {
    uint4* place = parts.at(token, 0, vector);
#pragma unroll 4
    for (int left = timeout_ms ? ranks() : 0; left; --left, place += parts.stride[1]) {
      store_sentinel(place);
    }
  }

 private:
  struct Deadline {
    int timeout_ms, spins = 0;
    uint64_t start = 0;

    __device__ void check() {
      if (++spins % 1024) return;
      uint64_t now;
      asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
      if (!start) start = now;
      const bool every_rank_pushed_in_time = now - start < timeout_ms * uint64_t{1000000};
      assert(every_rank_pushed_in_time);
    }
  };

  // Spinning on every part would slow this rank's own push. With a few tokens, every eighth lane
  // spins on one part, so that the first rows are summed while the predecessor pushes the rest.
  // Otherwise it is quicker to await the predecessor's end.
  __device__ void await_pushes(int token, int vector) const {
    constexpr int kMostSpinningTokens = 12;
    if (tokens() == 1 || tokens() > kMostSpinningTokens) return pdl_wait();
    const unsigned lanes = __activemask();
    if (threadIdx.x % 8 == 0) read(token, ranks() - 1, vector);
    __syncwarp(lanes);
  }

  // Adds as many whole batches of parts as are `left`. Predicated loads would spill registers.
  template <int kBatch>
  __device__ void add_batches(Float8& total, const uint4*& place, int& left) const {
    const int stride = parts.stride[1];
    Deadline deadline{timeout_ms};
#pragma unroll 1
    while (left >= kBatch) {
      uint4 batch[kBatch];
      bool waiting = false;
#pragma unroll
      for (uint4& v : batch) v = load(place), place += stride;
#pragma unroll
      for (const uint4& v : batch) waiting |= pending(v);
      if (waiting) {
        place -= kBatch * stride;
        deadline.check();
        continue;
      }
#pragma unroll
      for (const uint4& v : batch) total.add(v);
      left -= kBatch;
    }
  }
};
