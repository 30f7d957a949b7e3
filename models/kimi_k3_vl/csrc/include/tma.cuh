// The tensor memory accelerator (TMA) copies a box of a stack of matrices into shared memory.
#pragma once

#include "cluster.cuh"
#include "tensor_map.cuh"

// `stack` is contiguous, and its last two axes are a row. A box is `rows` by `bytes` of one matrix.
inline CUtensorMap make_tensor_map(const View<uint8_t, 4>& stack, int rows, int bytes) {
  const cuuint64_t row = cuuint64_t(stack.size[2]) * stack.size[3];
  const cuuint64_t sizes[] = {row / 8, cuuint64_t(stack.size[1]), cuuint64_t(stack.size[0])};
  const cuuint64_t strides[] = {row, row * sizes[1]};
  const cuuint32_t box[] = {cuuint32_t(bytes / 8), cuuint32_t(rows), 1};
  return encode_tensor_map(CU_TENSOR_MAP_DATA_TYPE_UINT64, stack.data, sizes, strides, box,
                           CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

// The box is marked evict-first in L2. What lies outside the matrix is filled with zeros, and
// counts towards the mbarrier's bytes.
__device__ inline void tma_load(void* place, const CUtensorMap& map, int byte, int row, int matrix,
                                MBarrier& barrier) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], policy; }" ::"r"(shared_address(place)),
      "l"(&map), "r"(byte / 8), "r"(row), "r"(matrix), "r"(shared_address(&barrier))
      : "memory");
}
