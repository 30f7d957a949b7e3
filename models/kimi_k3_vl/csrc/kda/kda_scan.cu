// Carries a request's state through its chunks, which is the serial part of the prefill. A producer
// warp fetches the chunks and updates the convolution's window.
//
// One request would leave most SMs idle, so a long one is cut into parts, as in a parallel scan. A
// part takes a state S to S·transition + offset. The first launch scans the first part. For each
// middle part it also finds the offset, by scanning from zero, and the transition, by scanning from
// the identity without values. These results are the carries. In the second launch, each later part
// composes the carries before it into its first state, and is scanned.
#include "kda_recurrence.cuh"

constexpr int kBlocks = kDim / 16 / kWarps;  // This many blocks hold one head's state.

// A matrix as the warps' fragments, [16 rows][fragment][lane]. A state's fragments are
// accumulators. A transition's are B operands: its bf16 rounding, and then what that rounding left
// over.
using Carry = uint4[kDim / 16][kDim / 8][32];

struct Arguments {
  KdaStep step;
  Ragged ragged;
  Carry* carries;  // [carries, heads]
  bool second;
};

// What a block scans. In the first launch, job j writes its request's carry j: the state after the
// first part, and then each middle part's offset and transition.
struct Job {
  enum Kind { kOutputs, kOffset, kTransition } kind;
  int index, part, first_chunk, end_chunk;  // The chunks count from the request's first.
  bool exists;

  __device__ Job(const Arguments& a, int request) : index(blockIdx.x / kBlocks) {
    const Request* r = &a.ragged.requests[request];
    const int end = request + 1 < a.ragged.count ? r[1].first_chunk : a.ragged.total_chunks;
    kind = a.second || index == 0 ? kOutputs : index % 2 ? kOffset : kTransition;
    part = a.second ? index + 1 : (index + 1) / 2;
    exists = part < r->parts - (kind != kOutputs);
    first_chunk = (end - r->first_chunk) * part / r->parts;
    end_chunk = (end - r->first_chunk) * (part + 1) / r->parts;
  }
};

__device__ uint4 as_bits(float4 v) { return reinterpret_cast<uint4&>(v); }

__device__ float4 left_over(float4 v) {
  return {v.x - round_bf16(v.x), v.y - round_bf16(v.y), v.z - round_bf16(v.z),
          v.w - round_bf16(v.w)};
}

__device__ void load_state(State& state, const Carry& carry, int tile) {
#pragma unroll
  for (int i = 0; i < kDim / 8; ++i) state[i] = as_floats(carry[tile][i][threadIdx.x % 32]);
}

__device__ void store_carry(const State& state, Carry& carry, int tile, bool transition) {
  auto operands = [](float4 left, float4 right) {
    return uint4{transposed(left.x, left.y), transposed(left.z, left.w),
                 transposed(right.x, right.y), transposed(right.z, right.w)};
  };
#pragma unroll
  for (int i = 0; i < kDim / 8; i += 2) {
    const float4 left = state[i], right = state[i + 1];
    carry[tile][i][threadIdx.x % 32] = transition ? operands(left, right) : as_bits(left);
    carry[tile][i + 1][threadIdx.x % 32] =
        transition ? operands(left_over(left), left_over(right)) : as_bits(right);
  }
}

// Takes the state past a part. Both factors are split into two bf16 terms, so that a state which
// hardly decays keeps 16 bits.
__device__ void compose(State& state, const Carry& offset, const Carry& transition, int tile) {
  uint4 high[kDim / 16], low[kDim / 16];
#pragma unroll
  for (int k = 0; k < kDim / 16; ++k) {
    high[k] = as_operand(state[2 * k], state[2 * k + 1]);
    low[k] = as_operand(left_over(state[2 * k]), left_over(state[2 * k + 1]));
  }
  load_state(state, offset, tile);
#pragma unroll
  for (int k = 0; k < kDim / 16; ++k) {
#pragma unroll
    for (int i = 0; i < kDim / 8; i += 2) {
      const uint4 rounded = transition[k][i][threadIdx.x % 32];
      mma16(state[i], state[i + 1], high[k], rounded);
      mma16(state[i], state[i + 1], low[k], rounded);
      mma16(state[i], state[i + 1], high[k], transition[k][i + 1][threadIdx.x % 32]);
    }
  }
}

// The slot that takes the state after a segment, or -1.
__device__ int slot_after(const Request& request, int slot, int segment) {
  return segment < kSnapshots ? request.snapshot_slots[segment] : slot;
}

// Writes to slot `to` a channel's window after `length` rows. `to` may be the request's own slot.
__device__ void write_window(const KdaStep& step, const Request& request, int slot, int channel,
                             int length, int to) {
  for (int i = 0; i < kTaps - 1; ++i) {
    const int position = length + i - (kTaps - 1);
    *step.windows.at(to, channel, i) =
        position >= 0   ? *step.projected.at(request.first_row + position, channel)
        : request.fresh ? bf16(0.f)
                        : *step.windows.at(slot, channel, length + i);
  }
}

__device__ void produce(const Arguments& a, Shared& shared, const Request& request, const Job& job,
                        int slot) {
  const int lane = threadIdx.x % 32, head = blockIdx.y,
            first_slice = blockIdx.x % kBlocks * kSlices;
  const unsigned turns = job.end_chunk - job.first_chunk;
  const Chunk* chunk =
      a.ragged.chunks + int64_t(request.first_chunk + job.first_chunk) * gridDim.y + head;
  for (unsigned turn = 0; turn < turns; ++turn, chunk += gridDim.y) {
    MBarrier& filled = shared.pipeline.acquire(turn);
    if (lane == 0) {
      fence_refill();
      filled.expect(sizeof(ChunkOperands) + sizeof(shared.values[0]));
      filled.bulk_load(&shared.operands[turn % kStages], &chunk->operands, sizeof(ChunkOperands));
      filled.bulk_load(shared.values[turn % kStages], &chunk->values[first_slice],
                       sizeof(shared.values[0]));
    }
    __syncwarp();
  }
  // The windows do not depend on the state, so the first part writes them all.
  for (int segment = 0; segment <= kSnapshots && job.part == 0; ++segment) {
    const int to = slot_after(request, slot, segment);
    for (int i = 0; i < 3 * kSlices && to >= 0; ++i) {
      const int channel = i % 3 * a.step.out.size[1] + head * kDim + (first_slice + i / 3) * kSlice;
      write_window(a.step, request, slot, channel + lane, request.ends[segment], to);
    }
  }
  shared.pipeline.drain(turns);
}

__global__ void __launch_bounds__(32 * (kWarps + 1), 1)
    kda_scan_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(16) uint8_t bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(bytes);
  const KdaStep& step = a.step;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, head = blockIdx.y;
  const Request& request = a.ragged.requests[blockIdx.z];
  const Job job(a, blockIdx.z);
  if (!job.exists) return;
  shared.pipeline.init(1);
  pdl_wait();
  const int slot = *step.slots.at(blockIdx.z);
  if (warp == kWarps) return produce(a, shared, request, job, slot);

  const int tile = blockIdx.x % kBlocks * kWarps + warp;  // It counts the state's rows by 16.
  const bool outputs = job.kind == Job::kOutputs;
  auto carry = [&](int n) -> Carry& {
    return a.carries[(request.first_carry + n) * gridDim.y + head];
  };
  auto pooled = [&](int slot, int i, int half) {
    return reinterpret_cast<float2*>(
        step.state.at(slot, head, 16 * tile + 8 * half + lane / 4, 8 * i + lane % 4 * 2));
  };
  State state = {};
  if (a.second) {
    load_state(state, carry(0), tile);
#pragma unroll 1
    for (int part = 1; part < job.part; ++part)
      compose(state, carry(2 * part - 1), carry(2 * part), tile);
  } else if (job.kind == Job::kTransition) {
    const float even = lane / 4 == lane % 4 * 2, odd = lane / 4 == lane % 4 * 2 + 1;
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      // A branch here would become an index, which moves the whole state to local memory.
      const float diagonal = i == tile;
      state[2 * i] = {diagonal * even, diagonal * odd, 0, 0};
      state[2 * i + 1] = {0, 0, diagonal * even, diagonal * odd};
    }
  } else if (outputs && !request.fresh) {
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i) {
      const float2 upper = *pooled(slot, i, 0), lower = *pooled(slot, i, 1);
      state[i] = {upper.x, upper.y, lower.x, lower.y};
    }
  }

  unsigned turn = 0;
  int chunk = 0;  // This is the segment's first, and then the one after its last.
#pragma unroll 1
  for (int segment = 0, start = 0; segment <= kSnapshots; start = request.ends[segment++]) {
    const int first = start + max(job.first_chunk - chunk, 0) * kChunk;
    const int length = min(request.ends[segment], start + (job.end_chunk - chunk) * kChunk) - first;
    if (length > 0) {
      bf16* out = step.out.at(request.first_row + first, head * kDim + 16 * tile + lane % 4 * 2);
      scan_segment(shared, turn, state, out, step.out.stride[0], length, outputs ? length : 0,
                   job.kind != Job::kTransition);
    }
    if (segment == kSnapshots) pdl_launch_dependents();
    chunk += ceil_div(request.ends[segment] - start, kChunk);
    const bool ends_here = (job.part == 0 || job.first_chunk < chunk) && chunk <= job.end_chunk;
    if (const int to = slot_after(request, slot, segment); outputs && ends_here && to >= 0) {
#pragma unroll
      for (int i = 0; i < kDim / 8; ++i) {
        *pooled(to, i, 0) = {state[i].x, state[i].y};
        *pooled(to, i, 1) = {state[i].z, state[i].w};
      }
    }
  }
  if (!a.second && request.parts > 1) {
    store_carry(state, carry(job.index), tile, job.kind == Job::kTransition);
  }
}

void kda_scan(TensorView projected, TensorView conv, TensorView f_b, TensorView decay_rate,
              TensorView dt_bias, TensorView norm, double decay_bound, double eps,
              TensorView windows, TensorView state, TensorView slots, TensorView out,
              TensorView requests, TensorView scratch, TensorView carries, bool second, bool pdl) {
  const int heads = decay_rate.size(0);
  const Arguments a{
      KdaStep(projected, conv, f_b, decay_rate, dt_bias, norm, decay_bound, eps, windows, state,
              slots, out),
      Ragged(requests, scratch, out.size(0), heads),
      reinterpret_cast<Carry*>(view<float>(carries, "carries", {-1, heads, kDim * kDim}).data),
      second};
  REQUIRE(slots.size(0) == a.ragged.count) << "every request needs a slot";
  int parts = 1;
  for (int i = 0; i < a.ragged.count; ++i) parts = std::max(parts, a.ragged.requests[i].parts);
  const int jobs = second ? parts - 1 : std::max(1, 2 * parts - 3);
  const Grid grid{dim3(kBlocks * jobs, heads, a.ragged.count), 32 * (kWarps + 1), 1,
                  sizeof(Shared)};
  launch(kda_scan_kernel, grid, out.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(kda_scan, kda_scan);
