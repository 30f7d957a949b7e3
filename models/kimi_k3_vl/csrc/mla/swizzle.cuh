// Slabs: rows of 128 bytes in shared memory, in the 128-byte swizzle that TMA and wgmma share.
//
// A slab starts on 1,024 bytes, and its row r keeps its 16-byte vector v at place v ^ r % 8.
#pragma once

#include "cluster.cuh"
#include "paging.cuh"
#include "tensor_map.cuh"

constexpr int kSlabRowBytes = 128, kSlabColumns = 64, kBoxBytes = kPageTokens * kSlabRowBytes;

__device__ inline int swizzled(int row, int vector) {
  return row * kSlabRowBytes + 16 * (vector ^ row % 8);
}

// Describes a dense matrix whose boxes are slabs of `box_rows`.
inline CUtensorMap make_slab_map(void* data, int64_t rows, int row_bytes,
                                 cuuint32_t box_rows = kPageTokens) {
  const cuuint64_t sizes[] = {cuuint64_t(row_bytes / 2), cuuint64_t(rows)}, pitch = row_bytes;
  const cuuint32_t box[] = {kSlabColumns, box_rows};
  return encode_tensor_map(CU_TENSOR_MAP_DATA_TYPE_UINT16, data, sizes, &pitch, box,
                           CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

inline CUtensorMap make_slab_map(const Paging& paging) {
  const int rows = paging.shard.page_rows();
  return make_slab_map(paging.pool, int64_t(paging.pages) * rows, paging.row_bytes, rows);
}

// Copies the `slab`-th 128 bytes of a box's rows.
__device__ inline void load_slab(void* place, const CUtensorMap& map, int row, int slab,
                                 MBarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(place)),
      "l"(&map), "r"(slab * kSlabColumns), "r"(row), "r"(shared_address(&barrier))
      : "memory");
}
