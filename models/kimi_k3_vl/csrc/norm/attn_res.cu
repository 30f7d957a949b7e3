// The residual update of AttnRes, as an online softmax over its sources.
//
// In a decode step a cluster takes a row, and blends the block residuals while the sublayer's
// output is still on its way. Only one reduction is left after that arrives: the final blend is
// a·frozen + b·total, so its norm follows from |frozen|², |total|² and frozen·total.
#include "cluster.cuh"
#include "lamport.cuh"

struct Arguments {
  Inbox inbox;
  View<bf16, 2> prefix, updated, out, tap;
  View<bf16, 3> block_residuals;
  View<float, 1> query;
  View<bf16, 1> norm;
  float eps;
  bool tap_blend;  // Otherwise the tap is the running sum.
};

// The running maximum and denominator of an online softmax.
struct Softmax {
  float row_max = -INFINITY, weight = 0;

  // Makes room for a source, and returns the factors of the sum so far and of that source.
  __device__ float2 admit(float score) {
    const float new_max = fmaxf(row_max, score);
    const float2 factors{__expf(row_max - new_max), __expf(score - new_max)};
    row_max = new_max;
    weight = weight * factors.x + factors.y;
    return factors;
  }
};

template <int kPartsAtOnce>
__global__ void __launch_bounds__(256, 2) attn_res_kernel(const Arguments a) {
  constexpr int kBlocksAtOnce = 4;
  const int hidden = a.query.size[0], column = ClusterReduce::first_column(),
            count = a.block_residuals.size[0];
  const bool active = column < hidden;
  const Float8 query = active ? Float8::load(a.query.at(column)) : Float8{};
  const uint4 norm = active && a.norm.data ? load16(a.norm.at(column)) : uint4{};
  auto score = [&](float squares, float dot) { return dot * rsqrtf(squares / hidden + a.eps); };
  ClusterReduce reduce;
  if (!a.inbox.timeout_ms) pdl_wait();

  for (int token = blockIdx.y; token < a.inbox.tokens(); token += gridDim.y) {
    const uint4 prefix = active && a.prefix.data ? load16(a.prefix.at(token, column)) : uint4{};
    Softmax frozen;
    Float8 blend;
    for (int first = 0; first < count; first += kBlocksAtOnce) {
      uint4 rows[kBlocksAtOnce];
      float4 sums[kBlocksAtOnce / 2];
#pragma unroll
      for (int i = 0; i < kBlocksAtOnce; ++i) {
        rows[i] = active && first + i < count
                      ? load16(a.block_residuals.at(first + i, token, column))
                      : uint4{};
      }
#pragma unroll
      for (int i = 0; i < kBlocksAtOnce; i += 2) {
        const Float8 x = rows[i], y = rows[i + 1];
        sums[i / 2] = {x.dot(x), x.dot(query), y.dot(y), y.dot(query)};
      }
      pdl_launch_dependents();  // Any sooner, the next launch's weights would delay the first rows.
      reduce.sum(sums);
#pragma unroll
      for (int i = 0; i < kBlocksAtOnce; ++i) {
        if (first + i >= count) break;
        const float4 s = sums[i / 2];
        const float2 factors = frozen.admit(i % 2 ? score(s.z, s.w) : score(s.x, s.y));
        blend.scale(factors.x);
        blend.add(rows[i], factors.y);
      }
    }

    Float8 total = active ? a.inbox.sum<kPartsAtOnce>(token, column / 8) : Float8{};
    if (a.prefix.data) total.add(prefix);
    const uint4 updated = total.packed();
    total = updated;
    float4 sums[1] = {{total.dot(total), total.dot(query), blend.dot(blend), blend.dot(total)}};
    reduce.sum(sums);
    const float4 s = sums[0];
    const float2 factors = frozen.admit(score(s.x, s.y));
    const float old = __fdividef(factors.x, frozen.weight),
                own = __fdividef(factors.y, frozen.weight);
    blend.scale(old);
    blend.add(total, own);
    const float squares = fmaxf(0, old * old * s.z + 2 * old * own * s.w + own * own * s.x);
    const uint4 mixture = blend.packed();
    const uint4 out = a.norm.data ? Float8(mixture).normed(squares, hidden, a.eps, norm) : mixture;

    if (active) a.inbox.reset(token, column / 8);
    pdl_wait();
    if (active) store16(a.out.at(token, column), out);
    if (active && a.updated.data) store16(a.updated.at(token, column), updated);
    if (active && a.tap.data) store16(a.tap.at(token, column), a.tap_blend ? mixture : updated);
  }
}

namespace many_rows {

// The persistent form gives a row to one block, whose threads hold several vectors each. That needs
// a fraction of the cluster's shuffles, which are what bounds a long step.
constexpr int kVectors = 4, kMaxThreads = 512;

struct Row {
  uint4 vectors[kVectors];

  __device__ static int column(int i) { return 8 * (threadIdx.x + i * blockDim.x); }

  // Columns past `width` are zeros. The loads are relaxed, as those of an inbox must be.
  __device__ static Row load(const void* row, int width) {
    Row result{};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (column(i) >= width) continue;
      uint4& v = result.vectors[i];
      asm volatile("ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                   : "l"(static_cast<const bf16*>(row) + column(i))
                   : "memory");
    }
    return result;
  }

  // All loads are in flight at once, and only a vector that has not arrived is then polled.
  __device__ static Row take(const Inbox& inbox, int token) {
    Row result = load(inbox.parts.at(token), 8 * inbox.vectors());
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      uint4& v = result.vectors[i];
      if (!inbox.timeout_ms || column(i) >= 8 * inbox.vectors()) continue;
      if (v.x == kSentinel || v.y == kSentinel || v.z == kSentinel || v.w == kSentinel) {
        v = inbox.read(token, 0, column(i) / 8);
      }
      inbox.reset(token, column(i) / 8);
    }
    return result;
  }

  __device__ void store(bf16* row, int width) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (column(i) < width) store16(row + column(i), vectors[i]);
    }
  }
};

// Every thread gets the block's sums. Rounds alternate between two buffers, so one barrier is
// enough.
__device__ float2 block_sum(float2 x, int& round) {
  __shared__ float2 buffers[2][kMaxThreads / 32];
  float2* slots = buffers[round++ % 2];
  x = {lane_sum(x.x), lane_sum(x.y)};
  if (threadIdx.x % 32 == 0) slots[threadIdx.x / 32] = x;
  __syncthreads();
  x = {};
  for (int warp = 0; warp < blockDim.x / 32; ++warp) x.x += slots[warp].x, x.y += slots[warp].y;
  return x;
}

__global__ void __launch_bounds__(kMaxThreads, 1) attn_res_kernel(const Arguments a) {
  const int hidden = a.query.size[0], count = a.block_residuals.size[0];
  // A thread keeps its part of the query in shared memory, since its registers hold the blend.
  extern __shared__ float4 queries[];
  auto query = [&](int half_vector) -> float4& {
    return queries[half_vector * blockDim.x + threadIdx.x];
  };
#pragma unroll
  for (int i = 0; i < 2 * kVectors; ++i) {
    const int column = Row::column(i / 2) + i % 2 * 4;
    query(i) = column < hidden ? *reinterpret_cast<const float4*>(a.query.at(column)) : float4{};
  }
  if (!a.inbox.timeout_ms) pdl_wait();
  int round = 0;
  for (int token = blockIdx.x; token < a.inbox.tokens(); token += gridDim.x) {
    Softmax softmax;
    Float8 blend[kVectors];
    auto admit = [&](Row row) {
      float2 sums{};
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const Float8 x = row.vectors[i];
        sums.x += x.dot(x);
        for (int half = 0; half < 2; ++half) {
          const float4 q = query(2 * i + half);
          const float* y = x.x + 4 * half;
          sums.y += y[0] * q.x + y[1] * q.y + y[2] * q.z + y[3] * q.w;
        }
      }
      sums = block_sum(sums, round);
      const float2 factors = softmax.admit(sums.y * rsqrtf(sums.x / hidden + a.eps));
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        uint4& v = row.vectors[i];  // Widening it again takes fewer registers than keeping it wide.
        asm volatile("" : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w));
        blend[i].scale(factors.x);
        blend[i].add(v, factors.y);
      }
    };

    // While a block residual is blended, the next is loaded. The prefix follows the last.
    Row row = Row::load(a.block_residuals.at(0, token), hidden);
#pragma unroll 1
    for (int n = 1; n <= count; ++n) {
      const bf16* following = n < count       ? a.block_residuals.at(n, token)
                              : a.prefix.data ? a.prefix.at(token)
                                              : nullptr;
      const Row next = Row::load(following, following ? hidden : 0);
      admit(row);
      row = next;
    }

    pdl_launch_dependents();
    pdl_wait();
    const Row output = Row::take(a.inbox, token);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      Float8 total = output.vectors[i];
      if (a.prefix.data) total.add(row.vectors[i]);
      row.vectors[i] = total.packed();
    }
    if (a.updated.data) row.store(a.updated.at(token), hidden);
    if (a.tap.data && !a.tap_blend) row.store(a.tap.at(token), hidden);
    const Row norm = Row::load(a.norm.data, a.norm.data ? hidden : 0);
    admit(row);

    Row out;
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      blend[i].scale(__fdividef(1, softmax.weight));
      blend[i] = out.vectors[i] = blend[i].packed();
      squares += blend[i].dot(blend[i]);
    }
    if (a.tap.data && a.tap_blend) out.store(a.tap.at(token), hidden);
    if (a.norm.data) {
      squares = block_sum({squares}, round).x;
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        out.vectors[i] = blend[i].normed(squares, hidden, a.eps, norm.vectors[i]);
      }
    }
    out.store(a.out.at(token), hidden);
  }
}

}  // namespace many_rows

// With a count of `multiprocessors`, it takes the persistent form.
void attn_res(TensorView parts, int timeout_ms, MaybeTensor prefix, TensorView block_residuals,
              TensorView query, MaybeTensor norm, double eps, MaybeTensor updated, TensorView out,
              MaybeTensor tap, bool tap_blend, int multiprocessors, bool pdl) {
  const int tokens = out.size(0), hidden = query.size(0);
  const Arguments a{Inbox::of<bf16>(parts, timeout_ms, tokens, hidden),
                    view<bf16>(prefix, "prefix", {tokens, hidden}),
                    view<bf16>(updated, "updated", {tokens, hidden}),
                    view<bf16>(out, "out", {tokens, hidden}),
                    view<bf16>(tap, "tap", {tokens, hidden}),
                    view<bf16>(block_residuals, "block_residuals", {-1, tokens, hidden}),
                    view<float>(query, "query", {hidden}),
                    view<bf16>(norm, "norm", {hidden}),
                    float(eps),
                    tap_blend};
  if (multiprocessors) {
    REQUIRE(a.inbox.ranks() == 1) << "the persistent form takes a reduced output";
    const int threads = 32 * ceil_div(hidden, 8 * 32 * many_rows::kVectors);
    REQUIRE(threads <= many_rows::kMaxThreads) << "a row of " << hidden << " is not supported";
    const int query_bytes = threads * many_rows::kVectors * sizeof(Float8);
    const int blocks = std::min(tokens, multiprocessors * (many_rows::kMaxThreads / threads));
    launch(many_rows::attn_res_kernel, {dim3(blocks), threads, 1, query_bytes}, out.device(), pdl,
           a);
  } else {
    // Fewer loads in flight take fewer registers, which lets all rows of a wide step run at once.
    auto kernel = a.inbox.ranks() > 1 ? attn_res_kernel<16> : attn_res_kernel<1>;
    launch(kernel, ClusterReduce::grid(hidden, tokens), out.device(), pdl, a);
  }
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(attn_res, attn_res);
