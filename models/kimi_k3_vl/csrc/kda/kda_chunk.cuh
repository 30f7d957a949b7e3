// What the kernels of KDA's prefill share: the batch, and the operands of a chunk of 16 tokens.
//
// With g the running sum of a chunk's log decays, the chunk takes the state S, value by key, to
//   U = solver (values + keys S^T),  output = queries S^T + attention U,  S decay + U^T end_keys.
// The decay between two tokens is split as e^g e^-g, so 16 log decays may add up to -80 at most.
#pragma once

#include "kda_step.cuh"
#include "mma.cuh"

constexpr int kChunk = 16, kSlice = 32, kMaxRequests = 256;
constexpr float kLowestDecayBound = -5;

// Rows are padded, so that a plain copy into shared memory has no bank conflicts.
struct alignas(16) ChunkOperands {
  bf16 queries[kChunk][kDim + 8];   // q e^g
  bf16 keys[kChunk][kDim + 8];      // -β k e^g
  bf16 end_keys[kChunk][kDim + 8];  // k e^(end - g)
  bf16 solver[kChunk][kChunk + 8];  // the inverse of I - the strict lower triangle of keys·k e^-g
  bf16 attention[kChunk][kChunk + 8];  // the lower triangle of queries·k e^-g
  float decay[kDim];                   // e^end
};

struct alignas(16) ChunkValues {
  bf16 rows[kChunk][kSlice + 8];  // β v
};

struct Chunk {
  ChunkOperands operands;
  ChunkValues values[kDim / kSlice];
};

// `requests` is a CPU tensor with a row for each: its length, and whether it is fresh.
struct Ragged {
  int count, first_rows[kMaxRequests + 1] = {}, first_chunks[kMaxRequests + 1] = {};
  bool fresh[kMaxRequests];
  Chunk* chunks;  // [chunks, heads]

  Ragged(TensorView requests, TensorView scratch, int rows, int heads) : count(requests.size(0)) {
    REQUIRE(requests.device().device_type == kDLCPU && requests.dtype() == dtype_of<int>() &&
            requests.IsContiguous() && requests.size(1) == 2 && count <= kMaxRequests)
        << "requests must be at most " << kMaxRequests << " rows of two int32 on the CPU";
    const int* given = static_cast<const int*>(requests.data_ptr());
    for (int i = 0; i < count; ++i) {
      first_rows[i + 1] = first_rows[i] + given[2 * i];
      first_chunks[i + 1] = first_chunks[i] + ceil_div(given[2 * i], kChunk);
      fresh[i] = given[2 * i + 1];
    }
    REQUIRE(first_rows[count] == rows) << "the lengths must add up to the rows";
    chunks = reinterpret_cast<Chunk*>(
        view<uint8_t>(scratch, "scratch", {first_chunks[count], heads, sizeof(Chunk)}).data);
  }
};

// 16 rows by 16 columns from `column` on, as the second operands of two products: rows 0 to 7, then
// 8 to 15. With `kTransposed`, as the first operand of one, with the columns for its rows.
template <bool kTransposed = false, int kPitch>
__device__ inline uint4 load_tile(const bf16 (&rows)[kChunk][kPitch], int column = 0) {
  const int lane = threadIdx.x % 32;
  return load_matrices<kTransposed>(&rows[lane % 8 + lane / 16 * 8][column + (lane & 8)]);
}

// The same tile as a first operand. With `kTransposed`, as the second operands of two products:
// columns 0 to 7, then 8 to 15.
template <bool kTransposed = false, int kPitch>
__device__ inline uint4 load_rows(const bf16 (&rows)[kChunk][kPitch], int column) {
  const int lane = threadIdx.x % 32;
  return load_matrices<kTransposed>(&rows[lane % 16][column + lane / 16 * 8]);
}

__device__ inline void mma16(float4& left, float4& right, uint4 a, uint4 b) {
  mma(left, a, b.x, b.y);
  mma(right, a, b.z, b.w);
}
