// Carries a request's state through its chunks, which is the serial part of the prefill. Value rows
// do not mix, so a warp keeps 16 of them in its accumulators and never waits for another. A
// producer warp fetches the chunks and updates the convolution's window.
#include "kda_chunk.cuh"
#include "pipeline.cuh"

// With this many stages two blocks cannot share an SM, so each warp has a tensor core to itself.
constexpr int kWarps = kSlice / 16, kStages = 8;

struct Arguments {
  KdaStep step;
  Ragged ragged;
};

struct Shared {
  ChunkOperands operands[kStages];
  ChunkValues values[kStages];
  Pipeline<kStages> pipeline;
};

__device__ uint4 as_operand(float4 left, float4 right) {
  return {pack_bf16(left.x, left.y), pack_bf16(left.z, left.w), pack_bf16(right.x, right.y),
          pack_bf16(right.z, right.w)};
}

// A warp's part of the state, as mma accumulators. Everything in the scan is transposed: rows are
// values, and columns are keys or tokens.
using State = float4[kDim / 8];

// The operands that head a chunk's chain of dependent products. They are loaded one chunk ahead.
struct Leading {
  uint4 keys[kDim / 16], values;

  __device__ Leading(const Shared& shared, unsigned turn)
      : values(load_tile<true>(shared.values[turn % kStages].rows, threadIdx.x / 32 * 16)) {
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      keys[i] = load_tile(shared.operands[turn % kStages].keys, 16 * i);
    }
  }
};

__device__ float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// The next chunk waits only for residual -> innovation -> state. The residual is split into two
// chains to shorten that path, and the output's products fill its latencies.
__device__ void advance(const ChunkOperands& chunk, const Leading& leading, State& state,
                        float4 (&output)[2]) {
  const Float8 v = leading.values;
  float4 residual[4] = {{v.x[0], v.x[1], v.x[2], v.x[3]}, {v.x[4], v.x[5], v.x[6], v.x[7]}};
  uint4 rounded[kDim / 16];
#pragma unroll
  for (int i = 0; i < kDim / 16; ++i) {
    rounded[i] = as_operand(state[2 * i], state[2 * i + 1]);
    mma16(residual[i % 2 * 2], residual[i % 2 * 2 + 1], rounded[i], leading.keys[i]);
  }
  output[0] = output[1] = {};
  auto query = [&](int first) {
#pragma unroll
    for (int i = first; i < first + kDim / 32; ++i) {
      mma16(output[0], output[1], rounded[i], load_tile(chunk.queries, 16 * i));
    }
  };
  query(0);
  float4 solved[2] = {};
  mma16(solved[0], solved[1], as_operand(residual[0] + residual[2], residual[1] + residual[3]),
        load_tile(chunk.solver));
  query(kDim / 32);
#pragma unroll
  for (int i = 0; i < kDim / 8; ++i) {
    const float2 d = reinterpret_cast<const float2*>(chunk.decay)[4 * i + threadIdx.x % 4];
    state[i] = decayed(state[i], {d.x, d.y, d.x, d.y});
  }
  const uint4 innovation = as_operand(solved[0], solved[1]);
#pragma unroll
  for (int i = 0; i < kDim / 16; ++i) {
    mma16(state[2 * i], state[2 * i + 1], innovation, load_rows<true>(chunk.end_keys, 16 * i));
  }
  mma16(output[0], output[1], innovation, load_tile(chunk.attention));
}

// Scans `length` rows, and writes their outputs from `out` on. The loop is software-pipelined:
// while a chunk is multiplied, the one before it is stored and the one after it is loaded.
__device__ void scan_segment(Shared& shared, unsigned& turn, State& state, bf16* out,
                             int64_t stride, int length) {
  const int row = threadIdx.x % 32 / 4;
  float4 output[2] = {};
  auto store_output = [&](int start) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 o = output[half];
      const int token = start + 8 * half + row;
      // Predicated stores keep the loop one basic block, which the compiler can schedule as a
      // whole.
      asm volatile(
          "{ .reg .pred p; setp.lt.u32 p, %3, %4;"
          "  @p st.global.b32 [%0], %1; @p st.global.b32 [%0 + 16], %2; }" ::"l"(out +
                                                                                 token * stride),
          "r"(transposed(o.x, o.y)), "r"(transposed(o.z, o.w)), "r"(token), "r"(length));
    }
  };
  shared.pipeline.wait(turn);
  Leading leading(shared, turn);
  int start = 0;
#pragma unroll 1
  for (; start < length; start += kChunk, ++turn) {
    const unsigned next = turn + (start + kChunk < length);
    shared.pipeline.wait(next);
    store_output(start - kChunk);
    advance(shared.operands[turn % kStages], leading, state, output);
    leading = Leading(shared, next);
    shared.pipeline.release(turn);
  }
  store_output(start - kChunk);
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

__global__ void __launch_bounds__(32 * (kWarps + 1), 1)
    kda_scan_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(16) uint8_t bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(bytes);
  const KdaStep& step = a.step;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int slice = blockIdx.x, head = blockIdx.y, index = blockIdx.z;
  const Request& request = a.ragged.requests[index];
  shared.pipeline.init(1);
  pdl_wait();
  const int slot = *step.slots.at(index);
  auto slot_after = [&](int segment) {
    return segment < kSnapshots ? request.snapshot_slots[segment] : slot;
  };

  if (warp == kWarps) {
    const int end_chunk = index + 1 < a.ragged.count ? a.ragged.requests[index + 1].first_chunk
                                                     : a.ragged.total_chunks;
    const unsigned turns = end_chunk - request.first_chunk;
    const Chunk* chunk = a.ragged.chunks + int64_t(request.first_chunk) * gridDim.y + head;
    for (unsigned turn = 0; turn < turns; ++turn, chunk += gridDim.y) {
      MBarrier& filled = shared.pipeline.acquire(turn);
      if (lane == 0) {
        fence_refill();
        filled.expect(sizeof(ChunkOperands) + sizeof(ChunkValues));
        filled.bulk_load(&shared.operands[turn % kStages], &chunk->operands, sizeof(ChunkOperands));
        filled.bulk_load(&shared.values[turn % kStages], &chunk->values[slice],
                         sizeof(ChunkValues));
      }
      __syncwarp();
    }
    for (int segment = 0; segment <= kSnapshots; ++segment) {
      if (slot_after(segment) < 0) continue;
      for (int part = 0; part < 3; ++part) {
        const int channel = part * step.out.size[1] + head * kDim + slice * kSlice + lane;
        write_window(step, request, slot, channel, request.ends[segment], slot_after(segment));
      }
    }
    return shared.pipeline.drain(turns);
  }

  const int first_value = slice * kSlice + warp * 16;
  auto pooled = [&](int slot, int i, int half) {
    return reinterpret_cast<float2*>(
        step.state.at(slot, head, first_value + 8 * half + lane / 4, 8 * i + lane % 4 * 2));
  };
  State state = {};
#pragma unroll
  for (int i = 0; i < kDim / 8; ++i) {
    if (request.fresh) break;
    const float2 upper = *pooled(slot, i, 0), lower = *pooled(slot, i, 1);
    state[i] = {upper.x, upper.y, lower.x, lower.y};
  }
  unsigned turn = 0;
#pragma unroll 1
  for (int segment = 0, start = 0; segment <= kSnapshots; start = request.ends[segment++]) {
    if (const int length = request.ends[segment] - start) {
      bf16* out = step.out.at(request.first_row + start, head * kDim + first_value + lane % 4 * 2);
      scan_segment(shared, turn, state, out, step.out.stride[0], length);
    }
    if (segment == kSnapshots) pdl_launch_dependents();
    if (const int to = slot_after(segment); to >= 0) {
#pragma unroll
      for (int i = 0; i < kDim / 8; ++i) {
        *pooled(to, i, 0) = {state[i].x, state[i].y};
        *pooled(to, i, 1) = {state[i].z, state[i].w};
      }
    }
  }
}

void kda_scan(TensorView projected, TensorView conv, TensorView f_b, TensorView decay_rate,
              TensorView dt_bias, TensorView norm, double decay_bound, double eps,
              TensorView windows, TensorView state, TensorView slots, TensorView out,
              TensorView requests, TensorView scratch, bool pdl) {
  const int heads = decay_rate.size(0);
  const Arguments a{KdaStep(projected, conv, f_b, decay_rate, dt_bias, norm, decay_bound, eps,
                            windows, state, slots, out),
                    Ragged(requests, scratch, out.size(0), heads)};
  REQUIRE(slots.size(0) == a.ragged.count) << "every request needs a slot";
  const Grid grid{dim3(kDim / kSlice, heads, a.ragged.count), 32 * (kWarps + 1), 1, sizeof(Shared)};
  launch(kda_scan_kernel, grid, out.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(kda_scan, kda_scan);
