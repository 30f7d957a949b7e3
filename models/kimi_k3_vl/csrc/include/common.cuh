// Argument checks, launching, and the device helpers that every kernel uses.
//
// Kernels overlap through programmatic dependent launch. One may start as soon as every block of
// its predecessor has called `pdl_launch_dependents`, and `pdl_wait` then blocks until that
// predecessor has ended. Every kernel waits before it ends, so all earlier ones have ended too.
//
// Before `pdl_wait`, a kernel writes no tensor from torch's allocator, whose memory may be what the
// predecessor still reads. It may read weights, the batch's metadata and earlier steps' caches.
// The residual update also reads its own earlier results, so between two updates some launch must
// call `pdl_launch_dependents` only after its `pdl_wait`.
#pragma once

#include <cuda_bf16.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/optional.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>

using bf16 = __nv_bfloat16;
using tvm::ffi::TensorView;
using MaybeTensor = tvm::ffi::Optional<TensorView>;

#define REQUIRE(condition) TVM_FFI_CHECK(condition, ValueError)

constexpr unsigned kWholeWarp = 0xffffffff;

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// A tensor whose last axis is dense. Offsets are 64-bit, since pools pass 2^31 elements.
template <class T, int kAxes>
struct View {
  T* data;
  int size[kAxes];
  int64_t stride[kAxes];

  template <class... Index>
  __device__ T* at(Index... index) const {
    int axis = 0;
    T* place = data;
    ((place += index * stride[axis++]), ...);
    return place;
  }
};

template <class T>
constexpr DLDataType dtype_of() {
  if (std::is_same_v<T, bf16>) return {kDLBfloat, 16, 1};
  if (std::is_same_v<T, uint8_t>) return {kDLUInt, 8, 1};
  return {std::is_floating_point_v<T> ? kDLFloat : kDLInt, 8 * sizeof(T), 1};
}

// Checks a tensor against `shape`, where -1 is any size. Rows must start on `alignment` bytes.
template <class T, int kAxes>
View<T, kAxes> view(TensorView tensor, const char* name, const int (&shape)[kAxes],
                    int alignment = 16) {
  REQUIRE(tensor.device().device_type == kDLCUDA) << name << " must be on a GPU";
  REQUIRE(tensor.dtype() == dtype_of<T>()) << name << " must be " << dtype_of<T>();
  REQUIRE(tensor.ndim() == kAxes) << name << " must have " << kAxes << " axes";
  View<T, kAxes> result{
      reinterpret_cast<T*>(static_cast<char*>(tensor.data_ptr()) + tensor.byte_offset())};
  REQUIRE(reinterpret_cast<uintptr_t>(result.data) % alignment == 0) << name << " is misaligned";
  for (int axis = 0; axis < kAxes; ++axis) {
    const int64_t size = tensor.size(axis), stride = tensor.stride(axis);
    const bool last = axis == kAxes - 1;
    REQUIRE(shape[axis] < 0 || size == shape[axis])
        << "axis " << axis << " of " << name << " is " << size << ", not " << shape[axis];
    REQUIRE(size == 1 || (last ? stride == 1 : stride * sizeof(T) % alignment == 0))
        << "axis " << axis << " of " << name << " has the unsupported stride " << stride;
    result.size[axis] = size;
    result.stride[axis] = last ? 1 : stride;
  }
  return result;
}

// An absent tensor has null data.
template <class T, int kAxes>
View<T, kAxes> view(MaybeTensor tensor, const char* name, const int (&shape)[kAxes]) {
  return tensor.has_value() ? view<T>(tensor.value(), name, shape) : View<T, kAxes>{};
}

struct Grid {
  dim3 blocks;
  int threads;
  int cluster = 1;  // blocks along x
  int shared_bytes = 0;
};

template <class Arguments>
void launch(void (*kernel)(Arguments), Grid grid, DLDevice device, bool pdl, Arguments arguments) {
  auto check = [](cudaError_t status) {
    TVM_FFI_CHECK(status == cudaSuccess, RuntimeError) << cudaGetErrorString(status);
  };
  // Kernels share an SM only if they ask for the same split of its L1 and shared memory.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100));
  if (grid.shared_bytes > 48 * 1024) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               grid.shared_bytes));
  }
  cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = pdl;
  attributes[1].val.clusterDim = {unsigned(grid.cluster), 1, 1};
  auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(device.device_type, device.device_id));
  const cudaLaunchConfig_t config{grid.blocks, dim3(grid.threads), size_t(grid.shared_bytes),
                                  stream,      attributes,         grid.cluster > 1 ? 2u : 1u};
  check(cudaLaunchKernelEx(&config, kernel, arguments));
}

__device__ inline void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

__device__ inline void pdl_launch_dependents() {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

// Keeps a value in a register. Otherwise the compiler derives it again wherever it is used, which
// lengthens the loops and the path from the input's arrival to the push.
template <class T>
__device__ inline T kept(T x) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(x));
  } else {
    asm volatile("" : "+r"(x));
  }
  return x;
}

// It is volatile, so that the compiler keeps a load on its side of `pdl_wait`.
__device__ inline uint4 load16(const void* place) {
  uint4 v;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(place)
               : "memory");
  return v;
}

// Both the place and the size must be multiples of 16 bytes.
__device__ inline void prefetch_l2(const void* place, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(place), "r"(bytes) : "memory");
}

__device__ inline float4 as_floats(uint4 v) { return reinterpret_cast<float4&>(v); }

__device__ inline void store16(void* place, uint4 v) { *static_cast<uint4*>(place) = v; }

__device__ inline float round_bf16(float x) { return __bfloat162float(__float2bfloat16(x)); }

__device__ inline uint32_t pack_bf16(float low, float high) {
  __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<uint32_t&>(pair);
}

// A 16-byte vector of bf16, widened.
struct Float8 {
  float x[8] = {};

  Float8() = default;

  __device__ Float8(uint4 v) {
    const uint32_t words[4] = {v.x, v.y, v.z, v.w};
    for (int i = 0; i < 4; ++i) {
      x[2 * i] = __uint_as_float(words[i] << 16);
      x[2 * i + 1] = __uint_as_float(words[i] & 0xffff0000);
    }
  }

  __device__ static Float8 load(const float* place) {
    const float4 low = as_floats(load16(place)), high = as_floats(load16(place + 4));
    const float values[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    Float8 result;
    for (int i = 0; i < 8; ++i) result.x[i] = values[i];
    return result;
  }

  __device__ uint4 packed() const {
    return {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]), pack_bf16(x[4], x[5]),
            pack_bf16(x[6], x[7])};
  }

  __device__ void add(const Float8& other, float factor = 1) {
    for (int i = 0; i < 8; ++i) x[i] += factor * other.x[i];
  }

  __device__ void scale(float factor) {
    for (int i = 0; i < 8; ++i) x[i] *= factor;
  }

  __device__ float dot(const Float8& other) const {
    float sum = 0;
    for (int i = 0; i < 8; ++i) sum += x[i] * other.x[i];
    return sum;
  }

  // RMSNorm's last step, for a row of `width` whose squares add up to `squares`.
  __device__ uint4 normed(float squares, int width, float eps, const Float8& weight) const {
    const float factor = rsqrtf(squares / width + eps);
    Float8 result;
    for (int i = 0; i < 8; ++i) result.x[i] = weight.x[i] * round_bf16(x[i] * factor);
    return result.packed();
  }
};

// Sums over each aligned run of `kLanes` lanes. All of them get the same bits.
template <int kLanes = 32>
__device__ inline float lane_sum(float x) {
  for (int step = kLanes / 2; step; step /= 2) x += __shfl_xor_sync(kWholeWarp, x, step);
  return x;
}

__device__ inline int lane_prefix_sum(int x) {
  for (int step = 1; step < 32; step *= 2) {
    const int below = __shfl_up_sync(kWholeWarp, x, step);
    if (threadIdx.x % 32 >= step) x += below;
  }
  return x;
}

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

struct Situ {
  float gate_limit, up_limit;

  __device__ float operator()(float gate, float up) const {
    return limited(gate, gate_limit) * sigmoid(gate) * limited(up, up_limit);
  }

  __device__ uint4 operator()(const Float8& gate, const Float8& up) const {
    Float8 result;
    for (int i = 0; i < 8; ++i) result.x[i] = (*this)(gate.x[i], up.x[i]);
    return result.packed();
  }

  __device__ static float limited(float x, float limit) {
    float y;  // It is good to 2^-11, a quarter of the rounding that follows.
    asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(__fdividef(x, limit)));
    return limit * y;
  }
};
