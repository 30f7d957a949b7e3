// Takes a request's state through its chunks. Value rows do not mix, so a warp keeps 16 of them in
// its accumulators and never waits for another. A third warp fetches chunks and moves the window.
#include "kda_chunk.cuh"
#include "pipeline.cuh"

constexpr int kWarps = kSlice / 16, kStages = 8;  // too many for two blocks to share an SM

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

// Everything is transposed here: rows are values, and columns are tokens or keys.
__device__ void advance(const ChunkOperands& chunk, const ChunkValues& values,
                        float4 (&state)[kDim / 8], float4 (&output)[2]) {
  const Float8 v = load_tile<true>(values.rows, threadIdx.x / 32 * 16);
  float4 residual[2] = {{v.x[0], v.x[1], v.x[2], v.x[3]}, {v.x[4], v.x[5], v.x[6], v.x[7]}};
#pragma unroll
  for (int i = 0; i < kDim / 16; ++i) {
    const uint4 rounded = as_operand(state[2 * i], state[2 * i + 1]);
    mma16(residual[0], residual[1], rounded, load_tile(chunk.keys, 16 * i));
    mma16(output[0], output[1], rounded, load_tile(chunk.queries, 16 * i));
  }
  float4 solved[2] = {};
  mma16(solved[0], solved[1], as_operand(residual[0], residual[1]), load_tile(chunk.solver));
#pragma unroll
  for (int i = 0; i < kDim / 8; ++i) {
    const float2 d = reinterpret_cast<const float2*>(chunk.decay)[4 * i + threadIdx.x % 4];
    state[i] = decayed(state[i], {d.x, d.y, d.x, d.y});
  }
  const uint4 innovation = as_operand(solved[0], solved[1]);
  mma16(output[0], output[1], innovation, load_tile(chunk.attention));
#pragma unroll
  for (int i = 0; i < kDim / 16; ++i) {
    mma16(state[2 * i], state[2 * i + 1], innovation, load_rows<true>(chunk.end_keys, 16 * i));
  }
}

__device__ void move_window(const KdaStep& step, int slot, int channel, int first_row, int length,
                            bool fresh) {
  bf16* window = step.windows.at(slot, channel);
  for (int i = 0; i < kTaps - 1; ++i) {
    const int position = length + i - (kTaps - 1);
    window[i] = position >= 0 ? *step.projected.at(first_row + position, channel)
                : fresh       ? bf16(0.f)
                              : window[length + i];
  }
}

__global__ void __launch_bounds__(32 * (kWarps + 1), 1)
    kda_scan_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(16) uint8_t bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(bytes);
  const KdaStep& step = a.step;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int slice = blockIdx.x, head = blockIdx.y, request = blockIdx.z;
  const int first_row = a.ragged.first_rows[request];
  const int length = a.ragged.first_rows[request + 1] - first_row;
  const unsigned turns = ceil_div(length, kChunk);
  const bool fresh = a.ragged.fresh[request];
  shared.pipeline.init(1);
  pdl_wait();
  const int slot = *step.slots.at(request);

  if (warp == kWarps) {
    const Chunk* chunk =
        a.ragged.chunks + int64_t(a.ragged.first_chunks[request]) * gridDim.y + head;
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
    for (int part = 0; part < 3; ++part) {
      const int channel = part * step.out.size[1] + head * kDim + slice * kSlice + lane;
      move_window(step, slot, channel, first_row, length, fresh);
    }
    return shared.pipeline.drain(turns);
  }

  const int first_value = slice * kSlice + warp * 16;
  auto pooled = [&](int i, int half) {
    return reinterpret_cast<float2*>(
        step.state.at(slot, head, first_value + 8 * half + lane / 4, 8 * i + lane % 4 * 2));
  };
  float4 state[kDim / 8] = {};
#pragma unroll
  for (int i = 0; i < kDim / 8; ++i) {
    if (fresh) break;
    const float2 upper = *pooled(i, 0), lower = *pooled(i, 1);
    state[i] = {upper.x, upper.y, lower.x, lower.y};
  }
  bf16* out = step.out.at(first_row + lane / 4, head * kDim + first_value + lane % 4 * 2);
  for (unsigned turn = 0; turn < turns; ++turn) {
    float4 output[2] = {};
    shared.pipeline.wait(turn);
    advance(shared.operands[turn % kStages], shared.values[turn % kStages], state, output);
    shared.pipeline.release(turn);
    for (int half = 0; half < 2; ++half, out += 8 * step.out.stride[0]) {
      const float4 o = output[half];
      const uint32_t low = transposed(o.x, o.y), high = transposed(o.z, o.w);
      if (turn * kChunk + 8 * half + lane / 4 >= length) continue;
      *reinterpret_cast<uint32_t*>(out) = low;
      *reinterpret_cast<uint32_t*>(out + 8) = high;
    }
  }
  pdl_launch_dependents();
#pragma unroll
  for (int i = 0; i < kDim / 8; ++i) {
    *pooled(i, 0) = {state[i].x, state[i].y};
    *pooled(i, 1) = {state[i].z, state[i].w};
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
