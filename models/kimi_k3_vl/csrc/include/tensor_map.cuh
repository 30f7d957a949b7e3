// A tensor map describes a tensor in global memory to the tensor memory accelerator (TMA).
#pragma once

#include <cudaTypedefs.h>

#include "common.cuh"

// The innermost axis comes first. `strides` are in bytes, and leave that axis out.
template <int kAxes>
inline CUtensorMap encode_tensor_map(CUtensorMapDataType type, void* data,
                                     const cuuint64_t (&sizes)[kAxes], const cuuint64_t* strides,
                                     const cuuint32_t (&box)[kAxes], CUtensorMapSwizzle swizzle,
                                     CUtensorMapL2promotion promotion) {
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  CUtensorMap map;
  const bool done = encode && encode(&map, type, kAxes, data, sizes, strides, box, steps,
                                     CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion,
                                     CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
  TVM_FFI_CHECK(done, RuntimeError) << "the driver could not make a tensor map";
  return map;
}
