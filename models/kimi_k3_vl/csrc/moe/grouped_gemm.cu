// The grouped GEMM of a long step's experts: gate and up with SiTU, or down. It reads the packed
// MXFP4 weights that decode reads.
//
// The kernel is persistent and warp-specialized. A work item is 384 rows of one expert by a run of
// up to 96 of its (token, choice) pairs, and SMs claim items from an atomic counter. A producer
// warpgroup loads 64 columns a stage: the weights by TMA, and the pairs' rows by a cp.async gather.
// Three consumer warpgroups dequantize their rows into registers and multiply. The weights are the
// instruction's A operand and the pairs its N side, so an expert with 18 pairs pays for 24.
//
// Down fills the SMs that gate and up leaves idle in its last wave. It needs `pdl_wait` only for
// the runs of that wave, since a counter tells it when all the earlier ones have been written.
#include "interleave.cuh"
#include "mma.cuh"
#include "mxfp4.cuh"
#include "pipeline.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

// A consumer has 152 registers, of which the sums take one for each pair. The stages fill 198 KiB.
constexpr int kWarps = 12, kLoaders = 128, kThreads = 32 * kWarps + kLoaders;
constexpr int kStages = 8, kPairs = 96;

struct Arguments {
  CUtensorMap tensor_map;  // Its box is one stage of `weights`.
  View<bf16, 2> x, out;    // `out` has a row for each pair, and `x` one for each `pairs_a_row`.
  View<uint8_t, 4> weights;
  View<int, 2> runs, pairs;
  int pairs_a_row;
  Situ situ;
  Decoder decoder;
};

// A warp has 32 rows: for gate and up, a unit of each of two tiles; for down, two units of one.
struct Shared {
  bf16 x[kStages][kPairs][64];
  uint8_t units[kStages][2 * kWarps][kUnitBytes];
  Pipeline<kStages> pipeline;
  int4 items[2 * kStages];  // The producers announce an item under the turn of its first stage.
};

// These are the columns of row 0 of `runs`. The plan zeroes all but the first.
enum Counter { kRuns, kClaimedUp, kClaimedDown, kWarpsInLastWave };

struct Item {
  const int* pairs;
  int count, expert, first_warp;  // `first_warp` is the item's first row divided by 32.
  int index;                      // Runs are sorted by width, so the narrowest items come last.

  __device__ Item(const Arguments& a, int4 run, int across)
      : pairs(a.pairs.at(run.x, run.y)),
        count(run.z),
        expert(run.x),
        first_warp(run.w % across * kWarps),
        index(run.w) {}
};

// The producers loop over an item's stages, and a thread copies 16 bytes of `kRows` rows in each.
// This sets the pace of a narrow item, so such an item gets a loop with fewer rows. Columns past
// the end of the matrix arrive as zeros.
template <bool kUp, int kRows = kPairs / 16>
__device__ void load(const Arguments& a, Shared& shared, const Item& item, unsigned& turn) {
  constexpr int kFewer = kRows > 3 ? 3 : kRows - 1;
  if constexpr (kFewer > 0) {
    if (item.count <= 16 * kFewer) return load<kUp, kFewer>(a, shared, item, turn);
  }
  const int thread = threadIdx.x % kLoaders, vector = thread % 8;
  const bf16* rows[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int pair = item.pairs[min(16 * i + thread / 8, item.count - 1)];
    rows[i] = a.x.at(kUp ? pair / a.pairs_a_row : pair, 8 * vector);
  }
  const uint32_t first = shared_address(&shared.x[0][thread / 8][8 * (vector ^ thread / 8 % 8)]);
#pragma unroll 1
  for (int stage = 0, left = a.x.size[1]; left > 0; ++stage, ++turn, left -= 64) {
    MBarrier& filled = shared.pipeline.acquire(turn);
    if (thread == kLoaders - 1) {
      fence_refill();
      filled.expect(sizeof(shared.units[0]));
      tma_load(shared.units[turn % kStages], a.tensor_map, stage * (kUp ? 1 : 2) * kUnitBytes,
               item.first_warp * (kUp ? 2 : 1), item.expert, filled);
    }
    const uint32_t place = first + turn % kStages * sizeof(shared.x[0]);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      asm volatile(
          "{ .reg .pred p; setp.lt.s32 p, %3, %4;"
          "  @p cp.async.cg.shared.global.L2::128B [%1], [%0], 16, %2; add.u64 %0, %0, 128; }"
          : "+l"(rows[i])
          : "r"(place + i * 16 * 128), "r"(8 * vector < left ? 16 : 0), "r"(16 * i),
            "r"(item.count - thread / 8)
          : "memory");
    }
    asm volatile(
        "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&filled))
        : "memory");
  }
}

// Dequantizes one fragment of a unit, 16 rows by a block of 32, into two A operands. Adding 100
// (0x64) to each E8M0 byte prescales it.
__device__ void decode(const Arguments& a, const Unit& unit, int fragment, uint4 (&operands)[2]) {
  const uint2 codes =
      fragment ? uint2{unit.codes.z, unit.codes.w} : uint2{unit.codes.x, unit.codes.y};
  const uint32_t scales = unit.scales + 0x64646464;
  auto scaled = [&](uint32_t pair, int lower) {
    // Both fragments' scales share a word, since the product can take either half for free.
    const uint32_t both = (lower ? scales >> 1 : scales * a.decoder.shift7) & 0x7f807f80;
    const auto halves = reinterpret_cast<const __nv_bfloat162&>(both);
    const auto scale = fragment ? __high2bfloat162(halves) : __low2bfloat162(halves);
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(reinterpret_cast<const uint32_t&>(scale)));
    return pair;
  };
  for (int i = 0; i < 2; ++i) {
    const uint4 v = a.decoder(i ? codes.y : codes.x);
    operands[i] = {scaled(v.x, 0), scaled(v.y, 1), scaled(v.z, 0), scaled(v.w, 1)};
  }
}

// Multiplies `kBlocks` of a stage's two blocks of 32 columns, from `first` on.
template <bool kUp, bool kWgmma, int kBlocks, int kTiles>
__device__ void multiply(const Arguments& a, Shared& shared, int stage, int first,
                         float4 (&sums)[2][kTiles]) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  uint4 operands[kBlocks][2][2];  // [block][half of the rows][half of the columns]
  for (int i = 0; i < 2 * kBlocks; ++i) {
    const int block = first + i / 2, half = i % 2;
    decode(a, shared.units[stage][2 * warp + (kUp ? half : block)], kUp ? block : half,
           operands[i / 2][half]);
  }
  if constexpr (kWgmma) {
    const uint32_t x = swizzled_rows(shared.x[0]) + stage * (sizeof(shared.x[0]) / 16) + 4 * first;
    for (int i = 0; i < 4 * kBlocks; ++i) pin(operands[i / 4][i % 2][i / 2 % 2]);
    begin_wgmmas();
    for (int i = 0; i < 4 * kBlocks; ++i) {
      wgmma(sums[i % 2], operands[i / 4][i % 2][i / 2 % 2], x + i / 2 * 2);
    }
    finish_wgmmas();
    for (int i = 0; i < 2 * kTiles; ++i) pin(sums[i % 2][i / 2]);
  } else {
#pragma unroll
    for (int i = 0; i < kBlocks * kTiles; ++i) {
      const int tile = i % kTiles, block = i / kTiles, vector = 4 * (first + block) + lane / 8;
      const uint4 x = load_matrices(&shared.x[stage][8 * tile + lane % 8][8 * (vector ^ lane % 8)]);
      for (int half = 0; half < 2; ++half) {
        mma(sums[half][tile], operands[block][half][0], x.x, x.y);
        mma(sums[half][tile], operands[block][half][1], x.z, x.w);
      }
    }
  }
}

// Both results are written interleaved, and down's is left `kPostscale` too small.
template <bool kUp, bool kWgmma, int kTiles>
__device__ void compute(const Arguments& a, Shared& shared, const Item& item, int warps,
                        unsigned& turn) {
  const int lane = threadIdx.x % 32, warp = item.first_warp + uniform(threadIdx.x / 32);
  turn = uniform(turn);
  int pairs[ceil_div(kTiles, 4)];
  for (int i = 0; i < ceil_div(kTiles, 4); ++i) {
    pairs[i] = 32 * i + lane < item.count ? item.pairs[32 * i + lane] : -1;
  }
  float4 sums[2][kTiles] = {};
  for (int left = a.x.size[1]; left > 0; left -= 64, ++turn) {
    shared.pipeline.wait(turn);  // The copies have landed, so `wgmma` needs no proxy fence.
    constexpr int kBlocks = kTiles < 12 ? 2 : 1;  // The widest items have registers for one.
#pragma unroll
    for (int block = 0; block < 2; block += kBlocks) {
      multiply<kUp, kWgmma, kBlocks>(a, shared, turn % kStages, block, sums);
    }
    shared.pipeline.release(turn);
  }
  if (warp >= warps) return;
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
    const int pair = __shfl_sync(kWholeWarp, pairs[i / 4], i % 4 * 8 + lane / 4);
    const float4 s = sums[0][i], t = sums[1][i];
    if constexpr (kUp) {
      auto situ = [&](float gate, float up) { return a.situ(kPostscale * gate, kPostscale * up); };
      const uint2 v{transposed(situ(s.x, s.z), situ(s.y, s.w)),
                    transposed(situ(t.x, t.z), situ(t.y, t.w))};
      bf16* place = a.out.at(pair, warp / 2 * 32 + lane % 4 * 8 + warp % 2 * 4);
      if (pair >= 0) *reinterpret_cast<uint2*>(place) = v;
    } else {
      const uint4 v{transposed(s.x, s.y), transposed(s.z, s.w), transposed(t.x, t.y),
                    transposed(t.z, t.w)};
      if (pair >= 0) store16(a.out.at(pair, warp * 32 + lane % 4 * 8), v);
    }
  }
}

template <bool kUp, bool kWgmma, int kTiles = kPairs / 8>
__device__ void compute_narrowest(const Arguments& a, Shared& shared, const Item& item, int warps,
                                  unsigned& turn) {
  constexpr int kNarrower = kTiles - (!kWgmma ? 4 : kTiles <= 4 ? 1 : 2);
  if constexpr (kNarrower > 0) {
    if (item.count <= 8 * kNarrower) {
      return compute_narrowest<kUp, kWgmma, kNarrower>(a, shared, item, warps, turn);
    }
  }
  // Up to 16 pairs, `mma` is quicker, since it makes no warp wait for the others.
  compute<kUp, kWgmma && (kTiles > 2), kTiles>(a, shared, item, warps, turn);
}

// One thread claims each item for its block. An item with no pairs ends the block's work.
template <bool kUp>
__device__ void produce(const Arguments& a, Shared& shared, int across) {
  const int runs = *a.runs.at(0, kRuns), across_up = ceil_div(a.x.size[1] / 16, kWarps);
  const int written_runs = (runs * across_up - int(gridDim.x)) / across_up;
  auto claim = [&] {
    return gridDim.x + atomicAdd(a.runs.at(0, kUp ? kClaimedUp : kClaimedDown), 1);
  };
  // A short item cannot hide the atomic's latency, and a long one is too much to claim early.
  const bool claims = threadIdx.x == kThreads - 1, early = a.x.size[1] <= 16 * 64;
  unsigned turn = 0;
  for (int index = blockIdx.x;;) {
    int4& slot = shared.items[turn % (2 * kStages)];
    if (claims) {
      int4 run{};
      if (index < runs * across)
        run = *reinterpret_cast<const int4*>(a.runs.at(1 + index / across));
      slot = {run.x, run.y, run.z, index};
      if (early) index = claim();
    }
    asm volatile("bar.sync 15, %0;" ::"n"(kLoaders) : "memory");
    const Item item(a, slot, across);
    if (!kUp && item.index >= written_runs * across) pdl_wait();
    if (!item.count) break;
    load<kUp>(a, shared, item, turn);
    if (claims && !early) index = claim();
  }
  MBarrier& filled = shared.pipeline.acquire(turn);  // An empty stage announces the end.
  filled.arrive();
  if (claims) filled.arrive();
  asm volatile("cp.async.wait_all;" ::: "memory");
  shared.pipeline.drain(turn + 1);
}

// The last wave is one item for each block. A warp that reaches it, or the end, has written all its
// earlier items, and releases them to down.
template <bool kUp, bool kWgmma>
__device__ void consume(const Arguments& a, Shared& shared, int across, int warps) {
  const int group = uniform(threadIdx.x / 128);
  int last_wave = *a.runs.at(0, kRuns) * across - gridDim.x;
  for (unsigned turn = 0;;) {
    shared.pipeline.wait(turn);
    const Item item(a, shared.items[turn % (2 * kStages)], across);
    if (kUp && item.index >= last_wave) {
      last_wave = INT_MAX;
      __syncwarp();
      if (threadIdx.x % 32 == 0) {
        asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(a.runs.at(0, kWarpsInLastWave))
                     : "memory");
      }
    }
    if (!item.count) return shared.pipeline.release(turn);
    if (item.first_warp + 4 * group < warps) {
      compute_narrowest<kUp, kWgmma>(a, shared, item, warps, turn);
      continue;
    }
    for (int left = a.x.size[1]; left > 0; left -= 64, ++turn) {
      shared.pipeline.wait(turn);
      shared.pipeline.release(turn);
    }
  }
}

template <bool kUp, bool kPortable>
__global__ void __launch_bounds__(kThreads, 1)
    grouped_gemm_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) uint8_t bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(bytes);
  // Every block of gate and up has begun before down does, so this spin cannot keep one waiting.
  for (int warps = 0; !kUp && threadIdx.x == 0 && warps < gridDim.x * kWarps;) {
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];"
                 : "=r"(warps)
                 : "l"(a.runs.at(0, kWarpsInLastWave))
                 : "memory");
  }
  shared.pipeline.init(kLoaders + 1);
  if (kUp) pdl_wait();
  pdl_launch_dependents();

  const int warps = a.weights.size[1] / (kUp ? 2 : 1), across = ceil_div(warps, kWarps);
  if (uniform(threadIdx.x / 128) == kWarps / 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    produce<kUp>(a, shared, across);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 152;");
    consume<kUp, kHasWgmma && !kPortable>(a, shared, across, warps);
  }
}

// `portable` takes the form that Blackwell runs, so that Hopper can test it.
void grouped_gemm(bool up, TensorView x, TensorView weights, TensorView runs, TensorView pairs,
                  double gate_limit, double up_limit, TensorView out, int blocks, bool portable,
                  bool pdl) {
  const int experts = pairs.size(0), k = x.size(1), n = out.size(1);
  REQUIRE(k % (up ? 64 : 32) == 0 && n % 32 == 0) << "the matrix must be whole units";
  REQUIRE(weights.IsContiguous()) << "the weights must be contiguous";
  Arguments a{{},
              view<bf16>(x, "x", {up ? int(pairs.size(1)) : int(out.size(0)), k}),
              view<bf16>(out, "out", {-1, n}),
              view<uint8_t>(weights, "weights",
                            {experts, n / (up ? 8 : 32), k / (up ? 64 : 32), kUnitBytes}),
              view<int>(runs, "runs", {-1, 4}),
              view<int>(pairs, "pairs", {experts, -1}, 4),
              int(out.size(0) / x.size(0)),
              {float(gate_limit), float(up_limit)}};
  a.tensor_map = make_tensor_map(a.weights, (up ? 2 : 1) * kWarps, (up ? 1 : 2) * kUnitBytes);
  void (*kernels[2][2])(Arguments) = {
      {grouped_gemm_kernel<false, false>, grouped_gemm_kernel<false, true>},
      {grouped_gemm_kernel<true, false>, grouped_gemm_kernel<true, true>}};
  launch(kernels[up][portable], {dim3(blocks), kThreads, 1, sizeof(Shared)}, out.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(grouped_gemm, grouped_gemm);
