// Computes all of a chunk that does not depend on the state: the convolution, the gates and the
// triangular solve. A block takes one head of one chunk. A warp has four of its tokens, and a lane
// four channels.
#include "kda_chunk.cuh"

constexpr int kWarps = 4, kEach = kChunk / kWarps;

struct Arguments {
  KdaStep step;  // On entry, its `out` holds the product of f_a and f_b.
  Ragged ragged;
};

struct Float4 {
  float x[4] = {};

  Float4() = default;

  __device__ Float4(float4 v) : x{v.x, v.y, v.z, v.w} {}

  __device__ Float4(const bf16* place) {
    const uint2 v = *reinterpret_cast<const uint2*>(place);
    const Float8 wide = uint4{v.x, v.y};
    for (int i = 0; i < 4; ++i) x[i] = wide.x[i];
  }

  __device__ void store(bf16* place) const {
    *reinterpret_cast<uint2*>(place) = {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3])};
  }

  __device__ Float4 operator*(const Float4& other) const {
    return float4{x[0] * other.x[0], x[1] * other.x[1], x[2] * other.x[2], x[3] * other.x[3]};
  }

  __device__ Float4 operator*(float factor) const {
    return *this * Float4(float4{factor, factor, factor, factor});
  }

  __device__ float inverse_length() const {
    return rsqrtf(lane_sum(x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3]) + 1e-6f);
  }
};

// Where a warp's tokens lie. Positions count from the request's first row.
struct Place {
  int request, first_row, position, end;  // The last is the end of the chunk's segment.
};

__device__ Place locate(const Ragged& ragged, int chunk, int first_token) {
  int index = 0;
  while (index + 1 < ragged.count && ragged.requests[index + 1].first_chunk <= chunk) ++index;
  const Request& request = ragged.requests[index];
  int start = 0, segment = 0;
  for (chunk -= request.first_chunk; start + chunk * kChunk >= request.ends[segment]; ++segment) {
    chunk -= ceil_div(request.ends[segment] - start, kChunk);
    start = request.ends[segment];
  }
  return {index, request.first_row, start + chunk * kChunk + first_token, request.ends[segment]};
}

// Tokens past the segment's end come out as zeros, which leave the state unchanged.
__device__ void convolve(const Arguments& a, const Place& place, int channel,
                         Float4 (&out)[kEach]) {
  Float4 raw[kEach + kTaps - 1];
#pragma unroll
  for (int i = 0; i < kEach + kTaps - 1; ++i) {
    const int position = place.position + i - (kTaps - 1);
    if (position >= 0 && position < place.end) {
      raw[i] = a.step.projected.at(place.first_row + position, channel);
    }
  }
  if (place.position < kTaps - 1 && !a.ragged.requests[place.request].fresh) {
    const int slot = *a.step.slots.at(place.request);
#pragma unroll
    for (int i = 0; i < kTaps - 1; ++i) {
      if (place.position + i >= kTaps - 1) break;
      for (int c = 0; c < 4; ++c) {
        raw[i].x[c] = *a.step.windows.at(slot, channel + c, place.position + i);
      }
    }
  }
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    const Float4 taps = *reinterpret_cast<const float4*>(a.step.conv.at(channel + c));
#pragma unroll
    for (int token = 0; token < kEach; ++token) {
      float sum = 0;
      for (int i = 0; i < kTaps; ++i) sum += taps.x[i] * raw[token + i].x[c];
      out[token].x[c] = place.position + token < place.end ? round_bf16(sum * sigmoid(sum)) : 0;
    }
  }
}

struct alignas(16) Shared {
  bf16 queries[kChunk][kDim + 8], keys[kChunk][kDim + 8], earlier_keys[kChunk][kDim + 8];
  float4 decays[kWarps][32];
  float overlap[kChunk][kChunk];
};

// Warp 0 computes the chunk's `solver`, and warp 1 its `attention`.
__device__ void relate(Shared& shared, ChunkOperands& out) {
  const int lane = threadIdx.x % 32;
  const bool solves = threadIdx.x < 32;
  float4 sums[2] = {};
  for (int column = 0; column < kDim; column += 16) {
    mma16(sums[0], sums[1], load_rows(solves ? shared.keys : shared.queries, column),
          load_tile(shared.earlier_keys, column));
  }
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + i % 2 * 8, column = lane % 4 * 2 + i / 2 * 8;
    const float4 s = sums[i / 2];
    const float2 v = i % 2 ? float2{s.z, s.w} : float2{s.x, s.y};
    if (solves) {
      *reinterpret_cast<float2*>(&shared.overlap[row][column]) = v;
    } else {
      *reinterpret_cast<uint32_t*>(&out.attention[row][column]) =
          pack_bf16(column <= row ? v.x : 0, column < row ? v.y : 0);
    }
  }
  __syncwarp();
  if (!solves || lane >= kChunk) return;
  float solved[kChunk];  // Each lane solves one column by forward substitution.
#pragma unroll
  for (int row = 0; row < kChunk; ++row) {
    solved[row] = row == lane;
#pragma unroll
    for (int i = 0; i < row; ++i) solved[row] += shared.overlap[row][i] * solved[i];
    out.solver[row][lane] = solved[row];
  }
}

__global__ void __launch_bounds__(32 * kWarps, 4)
    kda_prepare_kernel(const __grid_constant__ Arguments a) {
  __shared__ Shared shared;
  const KdaStep& step = a.step;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, chunk = blockIdx.x, head = blockIdx.y;
  const int width = step.out.size[1], channel = head * kDim + 4 * lane;
  const Place place = locate(a.ragged, chunk, warp * kEach);
  const Float4 bias = *reinterpret_cast<const float4*>(step.dt_bias.at(channel));
  const float rate = *step.decay_rate.at(head);
  pdl_wait();
  pdl_launch_dependents();

  Float4 decays[kEach], sum, q[kEach], k[kEach], v[kEach];
  float betas[kEach];
#pragma unroll
  for (int token = 0; token < kEach; ++token) {
    const int row = place.first_row + min(place.position + token, place.end - 1);
    const float bound = place.position + token < place.end ? step.decay_bound : 0;
    const Float4 f = step.out.at(row, channel);
    for (int c = 0; c < 4; ++c) sum.x[c] += bound * sigmoid(rate * (f.x[c] + bias.x[c]));
    decays[token] = sum;
    betas[token] = sigmoid(*step.projected.at(row, 4 * width + kDim + head));
  }
  shared.decays[warp][lane] = {sum.x[0], sum.x[1], sum.x[2], sum.x[3]};
  convolve(a, place, channel, q);
  convolve(a, place, width + channel, k);
  convolve(a, place, 2 * width + channel, v);
  __syncthreads();

  Float4 before, end;
  for (int other = 0; other < kWarps; ++other) {
    if (other == warp) before = end;
    const Float4 theirs = shared.decays[other][lane];
    for (int c = 0; c < 4; ++c) end.x[c] += theirs.x[c];
  }
  for (float& x : end.x) x = __expf(x);
  Chunk& out = a.ragged.chunks[int64_t(chunk) * gridDim.y + head];
  if (warp == 0) {
    reinterpret_cast<float4*>(out.operands.decay)[lane] = {end.x[0], end.x[1], end.x[2], end.x[3]};
  }
#pragma unroll
  for (int token = 0; token < kEach; ++token) {
    const int row = warp * kEach + token;
    Float4 later, earlier;
    for (int c = 0; c < 4; ++c) {
      later.x[c] = __expf(before.x[c] + decays[token].x[c]);
      earlier.x[c] = __fdividef(1, later.x[c]);
    }
    const Float4 key = k[token] * k[token].inverse_length();
    const Float4 query = q[token] * (q[token].inverse_length() * rsqrtf(kDim)) * later;
    const Float4 later_key = key * -betas[token] * later, earlier_key = key * earlier;
    query.store(&shared.queries[row][4 * lane]);
    query.store(&out.operands.queries[row][4 * lane]);
    later_key.store(&shared.keys[row][4 * lane]);
    later_key.store(&out.operands.keys[row][4 * lane]);
    earlier_key.store(&shared.earlier_keys[row][4 * lane]);
    (earlier_key * end).store(&out.operands.end_keys[row][4 * lane]);
    (v[token] * betas[token]).store(&out.values[4 * lane / kSlice].rows[row][4 * lane % kSlice]);
  }
  __syncthreads();
  if (warp < 2) relate(shared, out.operands);
}

void kda_prepare(TensorView projected, TensorView conv, TensorView f_b, TensorView decay_rate,
                 TensorView dt_bias, TensorView norm, double decay_bound, double eps,
                 TensorView windows, TensorView state, TensorView slots, TensorView out,
                 TensorView requests, TensorView scratch, bool pdl) {
  REQUIRE(decay_bound >= kLowestDecayBound) << "the decay's bound is below " << kLowestDecayBound;
  const int heads = decay_rate.size(0);
  const Arguments a{KdaStep(projected, conv, f_b, decay_rate, dt_bias, norm, decay_bound, eps,
                            windows, state, slots, out),
                    Ragged(requests, scratch, out.size(0), heads)};
  launch(kda_prepare_kernel, {dim3(a.ragged.total_chunks, heads), 32 * kWarps}, out.device(), pdl,
         a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(kda_prepare, kda_prepare);
