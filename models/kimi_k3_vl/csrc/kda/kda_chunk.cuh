// The batch and the chunk operands that the kernels of KDA's chunkwise prefill share.
//
// Let g be the running sum of the log decays within a chunk of 16 tokens, and S the state, value by
// key. The chunk computes (the WY form of the delta rule)
//   U = solver (values + keys S^T),  output = queries S^T + attention U,  S' = S decay + U^T
//   end_keys.
// The decay between two tokens is factored as e^g e^-g. Both factors must stay finite in bf16, so a
// chunk's 16 log decays may add up to -80 at most.
#pragma once

#include "kda_step.cuh"
#include "mma.cuh"

constexpr int kChunk = 16, kSlice = 32, kMaxRequests = 64, kSnapshots = 2;
constexpr float kLowestDecayBound = -5;

// Rows are padded in global memory too, so that one bulk copy gives a layout in shared memory that
// `ldmatrix` reads without bank conflicts.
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

// Snapshots cut a request's rows into segments. Each segment starts a new chunk and pads its last
// one, so a snapshot may lie at any offset.
struct Request {
  int first_row, first_chunk, fresh;
  int ends[kSnapshots + 1];        // of each segment, counted from `first_row`
  int snapshot_slots[kSnapshots];  // for the state after each segment but the last, or -1
  int parts, first_carry;          // `kda_scan.cu` scans this many parts in parallel.
};

// The requests travel as kernel parameters, which spares a copy to the device.
struct Ragged {
  Request requests[kMaxRequests];
  int count, total_chunks;
  Chunk* chunks;  // [total_chunks, heads]

  // `table` is an int32 tensor on the CPU, whose rows are `Request`s.
  Ragged(TensorView table, TensorView scratch, int rows, int heads)
      : count(table.size(0)), total_chunks(scratch.size(0)) {
    REQUIRE(table.device().device_type == kDLCPU && table.dtype() == dtype_of<int>() &&
            table.IsContiguous() && table.size(1) * sizeof(int) == sizeof(Request) && count > 0 &&
            count <= kMaxRequests)
        << "the table must hold 1 to " << kMaxRequests << " requests on the CPU";
    std::copy_n(static_cast<const Request*>(table.data_ptr()), count, requests);
    const Request& last = requests[count - 1];
    REQUIRE(last.first_row + last.ends[kSnapshots] == rows)
        << "the lengths must add up to the rows";
    chunks = reinterpret_cast<Chunk*>(
        view<uint8_t>(scratch, "scratch", {-1, heads, sizeof(Chunk)}).data);
  }
};

// Loads 16 rows by 16 columns, from `column` on, as the B operands of two products: rows 0 to 7,
// then rows 8 to 15. With `kTransposed` it is the A operand of one, whose rows are the columns.
template <bool kTransposed = false, int kPitch>
__device__ inline uint4 load_tile(const bf16 (&rows)[kChunk][kPitch], int column = 0) {
  const int lane = threadIdx.x % 32;
  return load_matrices<kTransposed>(&rows[lane % 8 + lane / 16 * 8][column + (lane & 8)]);
}

// Loads the same tile as an A operand. With `kTransposed` it is the B operands of two products:
// columns 0 to 7, then columns 8 to 15.
template <bool kTransposed = false, int kPitch>
__device__ inline uint4 load_rows(const bf16 (&rows)[kChunk][kPitch], int column) {
  const int lane = threadIdx.x % 32;
  return load_matrices<kTransposed>(&rows[lane % 16][column + lane / 16 * 8]);
}

__device__ inline void mma16(float4& left, float4& right, uint4 a, uint4 b) {
  mma(left, a, b.x, b.y);
  mma(right, a, b.z, b.w);
}
