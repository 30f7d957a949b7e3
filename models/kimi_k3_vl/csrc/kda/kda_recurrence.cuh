// The recurrence over a run of chunks. Value rows do not mix, so a warp keeps 16 of them in its
// accumulators and never waits for another.
#pragma once

#include "kda_chunk.cuh"
#include "pipeline.cuh"

// With this many stages two blocks cannot share an SM, so each warp has a tensor core to itself.
constexpr int kWarps = 4, kStages = 8;
constexpr int kSlices = 16 * kWarps / kSlice;

struct Shared {
  ChunkOperands operands[kStages];
  ChunkValues values[kStages][kSlices];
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

  __device__ Leading(const Shared& shared, unsigned turn, bool with_values) {
    const int row = threadIdx.x / 32 * 16;
    values = load_tile<true>(shared.values[turn % kStages][row / kSlice].rows, row % kSlice);
    if (!with_values) values = {};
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

// Scans `length` rows, and writes the first `stored` outputs from `out` on. The loop is
// software-pipelined: while a chunk is multiplied, the one before it is stored and the one after it
// is loaded.
__device__ void scan_segment(Shared& shared, unsigned& turn, State& state, bf16* out,
                             int64_t stride, int length, int stored, bool with_values) {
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
          "r"(transposed(o.x, o.y)), "r"(transposed(o.z, o.w)), "r"(token), "r"(stored));
    }
  };
  shared.pipeline.wait(turn);
  Leading leading(shared, turn, with_values);
  int start = 0;
#pragma unroll 1
  for (; start < length; start += kChunk, ++turn) {
    const unsigned next = turn + (start + kChunk < length);
    shared.pipeline.wait(next);
    store_output(start - kChunk);
    advance(shared.operands[turn % kStages], leading, state, output);
    leading = Leading(shared, next, with_values);
    shared.pipeline.release(turn);
  }
  store_output(start - kChunk);
}
