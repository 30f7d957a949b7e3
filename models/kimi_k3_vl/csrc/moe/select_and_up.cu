// For a single token: the router's choice, and the chosen experts' gate and up matrices with SiTU.
//
// Every block repeats the choice, so its weights start to load without a launch in between. It then
// takes every n-th tile of the local experts. A tile is 8 gate and 8 up rows, whose columns the
// warps divide (split-K), and each warp streams its columns through a ring of its own. The results
// are those of `select_experts` and `experts_up`, except that the groups are in the order of
// choice.
#include "mma.cuh"
#include "mxfp4.cuh"
#include "selection.cuh"

constexpr int kWarps = kThreads / 32, kMaxStages = 4;
// Small rings let a block start beside the projection before it. But two such blocks can land on
// one SM, which costs a long run more than the early start gains, so that takes over half an SM.
constexpr int kShortRun = 3, kSmallRingBytes = 90 << 10, kLargeRingBytes = 120 << 10;
constexpr int kTilesAtOnce = 8;   // The warps' sums are added up after this many tiles.
constexpr int kEarlyVectors = 4;  // A thread loads this much of the latent during the choice.

struct Arguments : Selection {
  View<uint8_t, 4> gate_up;
  View<bf16, 3> hidden;
  Situ situ;
  int stages;
  Decoder decoder;

  __device__ int tiles() const { return gate_up.size[1]; }
  __device__ int units() const { return gate_up.size[2]; }

  // The last block writes the choice and the plan. It takes no tiles, since its fence would wait
  // for their copies.
  __device__ static int workers() { return gridDim.x - 1; }

  // The group and the tile that are this block's n-th.
  __device__ int2 locate(int n) const {
    const unsigned item = blockIdx.x + n * workers();
    return {int(item / tiles()), int(item % tiles())};
  }
};

// This follows the stages in shared memory.
struct Shared {
  MBarrier filled[kWarps][kMaxStages];
  uint16_t experts[kWarps][kMaxTopK];  // Each warp has its own list of the groups' local experts.
  float weights[kMaxTopK];             // Each group has its routing weight here.
  union {
    TopK<kThreads>::Shared choice;
    float2 partials[kTilesAtOnce][kWarps][8];  // Each is a gate's sum and an up's.
  };

  // The latent follows the partial sums, so it too overwrites the choice.
  __device__ bf16* latent() { return reinterpret_cast<bf16*>(&partials + 1); }

  static int bytes(int width) {
    return std::max(sizeof(Shared), offsetof(Shared, partials) + sizeof(partials) + 2 * width);
  }
};

// Lane i of a warp holds the i-th choice. Its group is -1 if another rank has the expert.
struct Choice {
  int local, group, groups;

  __device__ Choice(const Arguments& a, Shared& shared) {
    const int lane = threadIdx.x % 32;
    local = lane < a.top_k() ? shared.choice.chosen[lane] - a.groups.first_local : -1;
    const bool is_local = unsigned(local) < a.groups.locals;
    const unsigned all = __ballot_sync(kWholeWarp, is_local);
    group = is_local ? __popc(all & ((1u << lane) - 1)) : -1;
    groups = __popc(all);
    if (is_local) shared.experts[threadIdx.x / 32][group] = local;
    __syncwarp();
  }
};

// A warp's columns of each of its block's tiles.
class Ring {
 public:
  // A copy's source is `rows` plus its group's expert, so the rest is known before the choice.
  struct Copy {
    int group;
    const uint8_t* rows;
  };

  const int first, units;

  __device__ Ring(const Arguments& a, uint8_t* stages, Shared& shared)
      : first(threadIdx.x / 32 * ceil_div(a.units(), kWarps)),
        units(max(0, min(ceil_div(a.units(), kWarps), a.units() - first))),
        a_(a),
        stages_(stages + first * kUnitBytes),
        filled_(shared.filled[threadIdx.x / 32]),
        experts_(shared.experts[threadIdx.x / 32]) {
    if (threadIdx.x % 32 < a.stages) filled_[threadIdx.x % 32].init();
  }

  __device__ Copy copy(int n) const {
    const int2 item = a_.locate(n);
    return {kept(item.x), kept(a_.gate_up.at(0, item.y, first))};
  }

  // One lane fills a stage.
  __device__ void fill(int slot, Copy copy) const {
    const uint8_t* source = copy.rows + experts_[copy.group] * a_.gate_up.stride[0];
    filled_[slot].expect(units * kUnitBytes);
    if (units) filled_[slot].bulk_load_once(stage(slot), source, units * kUnitBytes);
  }

  __device__ const uint8_t* wait(int slot, int turn) const {
    filled_[slot].wait(turn);
    return stage(slot);
  }

 private:
  __device__ uint8_t* stage(int slot) const { return stages_ + slot * a_.units() * kUnitBytes; }

  const Arguments& a_;
  uint8_t* stages_;
  MBarrier* filled_;
  const uint16_t* experts_;
};

// Takes the token's latent from the inbox into shared memory, rounded and prescaled.
class LatentLoader {
 public:
  __device__ LatentLoader(const Arguments& a) : a_(a), vectors_(a.latent.size[1] / 4) {
    for (int i = 0; i < kEarlyVectors; ++i) places_[i] = kept(place(i));
  }

  // These loads would queue behind the weights if they came later.
  __device__ void start() {
    for (int i = 0; i < kEarlyVectors; ++i) early_[i] = Inbox::load(places_[i]);
  }

  // If a part is late, or the latent is long, the vectors are read one by one.
  __device__ void finish(bf16* latent) const {
    bool late = false;
    for (int i = 0; i < kEarlyVectors; ++i) {
      late |= a_.inbox.pending(early_[i]);
      store(latent, i, early_[i]);
    }
#pragma unroll 1
    for (int i = late ? 0 : kEarlyVectors; vector(i) < vectors_; ++i)
      store(latent, i, a_.inbox.read(place(i)));
  }

 private:
  __device__ static int vector(int i) { return threadIdx.x + i * kThreads; }
  __device__ const uint4* place(int i) const {
    return a_.latent_at(0, min(vector(i), vectors_ - 1));
  }

  __device__ void store(bf16* latent, int i, uint4 raw) const {
    const float4 v = as_floats(raw);
    const uint2 words{prescaled(pack_bf16(v.x, v.y)), prescaled(pack_bf16(v.z, v.w))};
    if (vector(i) < vectors_) reinterpret_cast<uint2*>(latent)[vector(i)] = words;
  }

  const Arguments& a_;
  const int vectors_;
  const uint4* places_[kEarlyVectors];
  uint4 early_[kEarlyVectors];
};

// Every column of the mma's B operand is the token. Lanes 4g to 4g + 3 get gate g and up g.
__device__ float2 multiply(const Arguments& a, const uint8_t* stage, const bf16* latent,
                           int units) {
  const uint4* inputs = reinterpret_cast<const uint4*>(latent) + threadIdx.x % 4;
  float2 sums{};
#pragma unroll 7
  for (int i = 0; i < units; ++i) {
    const Unit unit(stage + i * kUnitBytes);
    auto scale = [&](int byte) {
      return __uint_as_float(__byte_perm(unit.scales, 0, 0x4440 + byte) << 23);
    };
    for (int fragment = 0; fragment < 2; ++fragment) {
      const uint4 x = inputs[8 * i + 4 * fragment];
      float4 block{};
      mma(block, a.decoder(fragment ? unit.codes.z : unit.codes.x), x.x, x.y);
      mma(block, a.decoder(fragment ? unit.codes.w : unit.codes.y), x.z, x.w);
      sums.x += block.x * scale(2 * fragment);
      sums.y += block.z * scale(2 * fragment + 1);
    }
  }
  return sums;
}

// One warp writes the plan. `experts_down` reads it before its wait, so a fence must publish it
// before that launch may start.
__device__ void publish(const Groups& groups, const Choice& choice) {
  const unsigned lane = threadIdx.x % 32;
  pdl_wait();
  if (lane == 0) *groups.experts.at(0) = choice.groups;
  if (choice.group >= 0) {
    *groups.experts.at(1 + choice.group) = choice.local;
    store16(groups.pairs.at(choice.group), {lane, ~0u, ~0u, ~0u});
    store16(groups.pairs.at(choice.group, 4), {~0u, ~0u, ~0u, ~0u});
  }
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
  __syncwarp();
  pdl_launch_dependents();
}

// Eight threads add up the warps' sums of a tile, and write its weighted activations.
__device__ void activate(const Arguments& a, const Shared& shared, int2 item) {
  const int row = threadIdx.x % 8;
  float gate = 0, up = 0;
  for (const auto& sums : shared.partials[threadIdx.x / 8]) gate += sums[row].x, up += sums[row].y;
  const float value = a.situ(kPostscale * gate, kPostscale * up) * shared.weights[item.x];
  pdl_wait();
  *a.hidden.at(item.x, 0, 8 * item.y + row) = value * kPrescale;
}

// The block's last thread counts it among those that have read the inbox.
__device__ unsigned count_reader(const Arguments& a) {
  return threadIdx.x == kThreads - 1 && a.inbox.timeout_ms ? a.earlier_readers(0, gridDim.x) : 0;
}

// The last reader's warp puts the sentinel back in the whole inbox.
__device__ void reset_if_last(const Arguments& a, unsigned earlier_readers) {
  if (!__any_sync(kWholeWarp, earlier_readers == gridDim.x - 1)) return;
#pragma unroll 1
  for (int vector = threadIdx.x % 32; vector < a.inbox.vectors(); vector += 32)
    a.inbox.reset(0, vector);
}

__global__ void __launch_bounds__(kThreads, 2)
    select_and_up_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(128) uint8_t stages[];
  Shared& shared = *reinterpret_cast<Shared*>(stages + a.stages * a.units() * kUnitBytes);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const bool writes = blockIdx.x == a.workers();
  if (!writes) pdl_launch_dependents();
  TopK<kThreads> top(shared.choice, a.bias);
  const bool padding = a.is_padding(0);
  if (!a.inbox.timeout_ms) pdl_wait();
  // The logits are often here already, so the first try for them overlaps the rest of the set-up.
  const uint4* place = a.logits_at(0, top.holds(0) ? top.vector(0) : 0);
  uint4 logits = Inbox::load(place);
  const Ring ring(a, stages, shared);
  const Ring::Copy opening = ring.copy(lane);
  LatentLoader latent(a);
  if (a.inbox.pending(logits)) logits = a.inbox.read(place);
  top.score({logits});
  if (!writes) latent.start();
  top.choose(a.top_k(), padding);
  const Choice choice(a, shared);
  if (writes) {
    if (warp == 0) publish(a.groups, choice);
    if (warp == 1) top.write(a.top_k(), a.scale, a.ids.data, a.weights.data);
    if (warp == kWarps - 1) reset_if_last(a, count_reader(a));
    return pdl_wait();
  }
  // Memory would serve all the stages at once, and so finish the first no sooner than the last. So
  // their first copies start one after another, each from its own lane.
  const bool opens = lane < a.stages && opening.group < choice.groups;
  if (opens && lane == 0) ring.fill(lane, opening);
  if (warp == 0) {
    const float weight = top.weight(a.top_k(), a.scale);
    if (choice.group >= 0) shared.weights[choice.group] = weight;
  }
  __syncthreads();
  latent.finish(shared.latent());
  __syncthreads();
  if (opens && lane == 1) ring.fill(lane, opening);
  const unsigned earlier_readers = count_reader(a);

  const int count = (choice.groups * a.tiles() - blockIdx.x + a.workers() - 1) / a.workers();
  for (int first = 0, slot = 0, turn = 0; first < count; first += kTilesAtOnce) {
    const int end = min(count, first + kTilesAtOnce), own = first + threadIdx.x / 8;
    const int2 item = a.locate(own);
    if (first) __syncthreads();
#pragma unroll 1
    for (int n = first; n < end; ++n) {
      const uint8_t* stage = ring.wait(slot, turn);
      if (opens && lane == 2 + n) ring.fill(lane, opening);
      const float2 sums = multiply(a, stage, shared.latent() + 64 * ring.first, ring.units);
      if (lane % 4 == 0) shared.partials[n - first][warp][lane / 4] = sums;
      if (n + a.stages < count) {
        fence_refill();
        __syncwarp();
        if (lane == 0) ring.fill(slot, ring.copy(n + a.stages));
      }
      if (++slot == a.stages) slot = 0, ++turn;
    }
    __syncthreads();
    if (own < end) activate(a, shared, item);
  }
  reset_if_last(a, earlier_readers);
  pdl_wait();
}

// It leaves `latent` unwritten, which only gives the width.
void select_and_up(TensorView parts, int timeout_ms, TensorView bias, double scale, int first_local,
                   int locals, MaybeTensor real_rows, TensorView arrivals, TensorView latent,
                   TensorView ids, TensorView weights, TensorView group_experts,
                   TensorView group_pairs, TensorView gate_up, double gate_limit, double up_limit,
                   TensorView hidden, int blocks, bool pdl) {
  const int width = latent.size(1), tiles = gate_up.size(1), groups = group_pairs.size(0);
  const int tile_bytes = width / 64 * kUnitBytes;
  REQUIRE(ids.size(0) == 1 && width % 64 == 0) << "it takes one token of whole units";
  REQUIRE(blocks > 1) << "the plan takes a block of its own";
  REQUIRE(gate_up.IsContiguous()) << "the weights must be contiguous";
  const float run = float(ids.size(1)) * locals / bias.size(0) * tiles / (blocks - 1);
  const int ring_bytes = run <= kShortRun ? kSmallRingBytes : kLargeRingBytes;
  const Arguments a{Selection::of(parts, timeout_ms, bias, scale, first_local, locals, real_rows,
                                  arrivals, latent, ids, weights, group_experts, group_pairs),
                    view<uint8_t>(gate_up, "gate_up", {locals, tiles, width / 64, kUnitBytes}),
                    view<bf16>(hidden, "hidden", {groups, kGroup, 8 * tiles}),
                    {float(gate_limit), float(up_limit)},
                    std::clamp(ring_bytes / tile_bytes, 1, kMaxStages)};
  const int bytes = std::max(ring_bytes, a.stages * tile_bytes) + Shared::bytes(width);
  const Grid grid{dim3(blocks), kThreads, 1, bytes};
  launch(select_and_up_kernel, grid, ids.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(select_and_up, select_and_up);
