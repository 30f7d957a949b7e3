// Draws a token from each row of logits, after min-p, top-k and top-p, without sorting the row.
//
// Top-k, top-p and the draw each look for the token at which a running sum over the sorted row
// reaches a target. A radix select finds it: a histogram of the keys' leading digit tells which
// bucket holds the token, and only that bucket's tokens are ranked. Weights are fixed-point
// integers, so no sum depends on the order of the atomics, and a row's result is reproducible.
#include <cfloat>

#include "common.cuh"

constexpr int kThreads = 1024, kWarps = kThreads / 32, kLoadsInFlight = 16;
constexpr int kDigitBits = 12, kBuckets = 1 << kDigitBits, kFirstShift = 64 - kDigitBits;
constexpr int kIdBits = 19, kGapBits = 64 - kIdBits;
constexpr float kBestWeight = 0x1p40f;
constexpr float kWidestGap = 28;  // At temperature 1, a gap past ln(kBestWeight) has no weight.

enum Setting { kTemperature, kTopK, kTopP, kMinP, kUniform, kSettings };

struct Arguments {
  View<float, 2> logits;
  View<double, 2> settings;
  View<int64_t, 1> tokens;
};

// The total weight of some tokens, and their number. Tokens of no weight are never counted.
struct Mass {
  uint64_t weight = 0;
  uint32_t count = 0;

  __device__ Mass operator+(Mass other) const {
    return {weight + other.weight, count + other.count};
  }

  __device__ uint64_t measure(bool by_count) const { return by_count ? count : weight; }

  __device__ Mass lane_prefix_sum() const {
    Mass sum = *this;
    for (int step = 1; step < 32; step *= 2) {
      const Mass below{__shfl_up_sync(kWholeWarp, sum.weight, step),
                       __shfl_up_sync(kWholeWarp, sum.count, step)};
      if (threadIdx.x % 32 >= step) sum = sum + below;
    }
    return sum;
  }
};

struct Row {
  const float* logits;
  int size;
  float inverse_temperature, min_p;
  bool by_logit;  // A row that is not truncated is drawn in the order of its ids.
  float best, gap_scale;

  // Every thread makes the same number of visits. Ids past the row's end have a logit of -inf.
  template <class Visit>
  __device__ void each_logit(Visit visit) const {
    for (int first = 0; first < size; first += kThreads * kLoadsInFlight) {
      float loaded[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const int id = first + i * kThreads + threadIdx.x;
        loaded[i] = id < size ? logits[id] : -INFINITY;
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) visit(loaded[i], first + i * kThreads + threadIdx.x);
    }
  }

  // The comparison is false for a NaN, which therefore has no weight.
  __device__ uint64_t weight(float logit) const {
    const float ratio = expf(-__fmul_rn(best - logit, inverse_temperature));
    return ratio >= min_p ? uint64_t(ratio * kBestWeight) : 0;
  }

  // Keys ascend in the row's order. The gap to the best logit is in fixed point, so that the
  // leading digit spreads the tokens evenly, and the id below it breaks ties.
  __device__ uint64_t key(float logit, int id) const {
    const uint64_t gap = __float2ull_rz((best - logit) * gap_scale);
    return (by_logit ? gap << kIdBits : uint64_t(id) << kGapBits) | id;
  }
};

// The masses of kBuckets ranges of keys. After `fill`, each includes all those before it.
class Histogram {
 public:
  __device__ Mass through(int bucket) const {
    if (bucket < 0) return {};
    return {uint64_t(high_[bucket]) << 32 | low_[bucket], count_[bucket]};
  }

  // Bucket b takes the 2^shift keys from `first + (b << shift)` on.
  __device__ void fill(const Row& row, uint64_t first, int shift) {
    __syncthreads();
    for (int bucket = threadIdx.x; bucket < kBuckets; bucket += kThreads) set(bucket, {});
    __syncthreads();
    row.each_logit([&](float logit, int id) {
      const uint64_t bucket = (row.key(logit, id) - first) >> shift;
      add(uint32_t(bucket), bucket < kBuckets ? row.weight(logit) : 0);
    });
    __syncthreads();
    accumulate();
    __syncthreads();
  }

 private:
  __device__ void set(int bucket, Mass mass) {
    low_[bucket] = mass.weight, high_[bucket] = mass.weight >> 32, count_[bucket] = mass.count;
  }

  __device__ void add(uint32_t bucket, uint64_t weight) {
    uint32_t count = weight > 0;
    // Atomics on one address run in turn, so a warp that agrees on its bucket sums first.
    if (__all_sync(kWholeWarp, bucket == __shfl_sync(kWholeWarp, bucket, 0))) {
      const uint32_t live = __ballot_sync(kWholeWarp, count);
      count = threadIdx.x % 32 ? 0 : __popc(live);
      weight = (uint64_t(__reduce_add_sync(kWholeWarp, uint32_t(weight >> 20))) << 20) +
               __reduce_add_sync(kWholeWarp, uint32_t(weight) & 0xfffff);
    }
    if (count == 0) return;
    // Shared memory has a native atomic add only for 32 bits, so the carry is passed by hand.
    const uint32_t low = weight, old = atomicAdd(&low_[bucket], low);
    if (const uint32_t high = (weight >> 32) + (old + low < old)) atomicAdd(&high_[bucket], high);
    atomicAdd(&count_[bucket], count);
  }

  __device__ void accumulate() {
    constexpr int kEach = kBuckets / kThreads;
    const int first = kEach * threadIdx.x, warp = threadIdx.x / 32;
    Mass own;
    for (int i = 0; i < kEach; ++i) own = own + through(first + i);
    Mass sum = own.lane_prefix_sum();
    if (threadIdx.x % 32 == 31) warp_sums_[warp] = sum;
    __syncthreads();
    for (int other = 0; other < warp; ++other) sum = sum + warp_sums_[other];
    for (int i = kEach - 1; i >= 0; --i) {
      const Mass mass = through(first + i);
      set(first + i, sum);
      sum = {sum.weight - mass.weight, sum.count - mass.count};
    }
  }

  uint32_t low_[kBuckets], high_[kBuckets], count_[kBuckets];
  Mass warp_sums_[kWarps];
};

struct alignas(16) Token {
  uint64_t key, weight;
};

struct Shared {
  Histogram coarse, fine;  // The first covers the whole row, and serves every select.
  Token candidates[kThreads], found;
  int gathered;
  float best[kWarps], least[kWarps];
};

// The first token at which the running count or weight reaches `target`, which the row's must do.
// Returns its key, and the weight of all tokens up to and including it.
__device__ Token radix_select(const Row& row, Shared& shared, bool by_count, uint64_t target) {
  Mass before;
  uint64_t first = 0;
  int shift = kFirstShift, count;
  for (const Histogram* histogram = &shared.coarse;; histogram = &shared.fine) {
    int bucket = 0;
    for (int step = kBuckets / 2; step; step /= 2) {
      if ((before + histogram->through(bucket + step - 1)).measure(by_count) < target) {
        bucket += step;
      }
    }
    const Mass below = histogram->through(bucket - 1);
    count = histogram->through(bucket).count - below.count;
    before = before + below;
    first += uint64_t(bucket) << shift;
    // Keys are distinct, so a bucket is small enough before the shift can turn negative.
    if (count <= kThreads) break;
    shift -= kDigitBits;
    shared.fine.fill(row, first, shift);
  }

  if (threadIdx.x == 0) shared.gathered = 0;
  __syncthreads();
  row.each_logit([&](float logit, int id) {
    const uint64_t key = row.key(logit, id);
    if ((key - first) >> shift) return;
    if (const uint64_t weight = row.weight(logit)) {
      shared.candidates[atomicAdd(&shared.gathered, 1)] = {key, weight};
    }
  });
  __syncthreads();
  if (threadIdx.x < count) {
    const Token own = shared.candidates[threadIdx.x];
    for (int i = 0; i < count; ++i) {
      const Token other = shared.candidates[i];
      if (other.key < own.key) before = before + Mass{other.weight, 1};
    }
    const Mass through = before + Mass{own.weight, 1};
    if (before.measure(by_count) < target && target <= through.measure(by_count)) {
      shared.found = {own.key, through.weight};
    }
  }
  __syncthreads();
  return shared.found;
}

// Finds the best logit, and the power of two that fits every gap that has weight into kGapBits.
__device__ void measure_range(Row& row, Shared& shared) {
  float best = -INFINITY, least = INFINITY;
  auto over_lanes = [&] {
    for (int step = 16; step; step /= 2) {
      best = fmaxf(best, __shfl_xor_sync(kWholeWarp, best, step));
      least = fminf(least, __shfl_xor_sync(kWholeWarp, least, step));
    }
  };
  row.each_logit([&](float logit, int) {
    best = fmaxf(best, logit);
    if (logit > -INFINITY) least = fminf(least, logit);
  });
  over_lanes();
  if (threadIdx.x % 32 == 0) {
    shared.best[threadIdx.x / 32] = best, shared.least[threadIdx.x / 32] = least;
  }
  __syncthreads();
  best = shared.best[threadIdx.x % 32], least = shared.least[threadIdx.x % 32];
  over_lanes();
  const float widest = fminf(best - least, kWidestGap / row.inverse_temperature);
  row.best = best;
  row.gap_scale = ldexpf(1, kGapBits - 1 - ilogbf(fminf(fmaxf(widest, 0x1p-60f), FLT_MAX)));
}

__global__ void __launch_bounds__(kThreads) sample_kernel(const Arguments a) {
  extern __shared__ uint4 storage[];
  Shared& shared = *reinterpret_cast<Shared*>(storage);
  pdl_wait();
  pdl_launch_dependents();

  const double* settings = a.settings.at(blockIdx.x);
  const int size = a.logits.size[1];
  Row row{a.logits.at(blockIdx.x), size, float(1 / settings[kTemperature]), float(settings[kMinP]),
          settings[kTopK] < size || settings[kTopP] < 1};
  measure_range(row, shared);
  shared.coarse.fill(row, 0, kFirstShift);

  const Mass all = shared.coarse.through(kBuckets - 1);
  Token last{0, all.weight};  // This is the last token that is kept, with the weight of them all.
  // The three selects share one loop, so that the kernel holds one copy of their code.
#pragma unroll 1
  for (const Setting setting : {kTopK, kTopP, kUniform}) {
    const double value = settings[setting], share = value * double(last.weight);
    const bool keeps_all = setting == kTopK ? value >= all.count : setting == kTopP && value >= 1;
    if (keeps_all || all.count == 0) continue;
    const uint64_t weight = setting == kTopP ? uint64_t(ceil(share)) : uint64_t(share) + 1;
    const uint64_t target = setting == kTopK ? uint64_t(value) : min(weight, last.weight);
    last = radix_select(row, shared, setting == kTopK, max(target, uint64_t(1)));
  }
  if (threadIdx.x == 0) *a.tokens.at(blockIdx.x) = last.key % (1 << kIdBits);
}

void sample(TensorView logits, TensorView settings, TensorView tokens, bool pdl) {
  const int rows = logits.size(0);
  const Arguments a{view<float>(logits, "logits", {rows, -1}, 4),
                    view<double>(settings, "settings", {rows, kSettings}, 8),
                    view<int64_t>(tokens, "tokens", {rows}, 8)};
  REQUIRE(a.logits.size[1] <= 1 << kIdBits) << "a row may have at most 2^" << kIdBits << " logits";
  launch(sample_kernel, {dim3(rows), kThreads, 1, sizeof(Shared)}, logits.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(sample, sample);
