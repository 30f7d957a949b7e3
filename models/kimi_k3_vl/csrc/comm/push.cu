#include "lamport.cuh"

constexpr int kThreads = 64;

struct Arguments {
  Inbox inbox;
  View<int, 2> ids;  // if given, part j of a token counts only when its expert ids[j] is local
  int first_local, locals;
  View<uint4, 2> rows;
  View<int64_t, 1> offsets;
  bool scatter;
};

// Bit j says whether a token's expert j is local. The choice was made before the predecessor's own
// wait, so this may come before ours.
__device__ unsigned local_choices(const Arguments& a, int token) {
  const int lane = threadIdx.x % 32, id = lane < a.inbox.ranks() ? *a.ids.at(token, lane) : -1;
  return __ballot_sync(kWholeWarp, unsigned(id - a.first_local) < a.locals);
}

__device__ Float8 sum_of_local_experts(const Arguments& a, unsigned local, int token, int vector) {
  constexpr int kBatch = 16;
  Float8 total;
  for (int first = 0; local; first += kBatch, local >>= kBatch) {
    uint4 batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      batch[i] = local >> i & 1 ? load16(a.inbox.parts.at(token, first + i, vector)) : uint4{};
    }
#pragma unroll
    for (const uint4& v : batch) total.add(v);
  }
  return total;
}

__global__ void __launch_bounds__(kThreads) push_kernel(const Arguments a) {
  __shared__ int64_t offsets[kThreads];
  const int token = blockIdx.x, vector = blockIdx.y * kThreads + threadIdx.x;
  const int peers = a.offsets.size[0], each = a.rows.size[1];
  if (threadIdx.x < peers) offsets[threadIdx.x] = *a.offsets.at(threadIdx.x);
  const unsigned local = a.ids.data ? local_choices(a, token) : 0;
  __syncthreads();
  a.inbox.open();

  const bool active = vector < a.inbox.vectors();  // The rest of a scatter is padding.
  uint4 v{};
  if (active && a.ids.data) {
    v = sum_of_local_experts(a, local, token, vector).packed();
  } else if (active) {
    v = a.inbox.ranks() == 1 ? a.inbox.read(token, 0, vector) : a.inbox.sum(token, vector).packed();
  }
  v = sendable(v);
  auto send = [&](int peer, int place) {
    store_relaxed(a.rows.at(token, place) + offsets[peer] / 16, v);
  };
  if (a.scatter) {
    if (vector < peers * each) send(vector / each, vector % each);
  } else if (active) {
    for (int peer = 0; peer < peers; ++peer) send(peer, vector);
  }
  if (active) a.inbox.reset(token, vector);
  pdl_wait();
}

void push(TensorView parts, int timeout_ms, MaybeTensor ids, int first_local, int locals,
          TensorView rows, TensorView offsets, bool scatter, bool pdl) {
  const Inbox inbox{vectors_of(parts, "inbox", {-1, -1, -1}), timeout_ms};
  REQUIRE(parts.dtype() == rows.dtype()) << "the inbox and the outbox differ in dtype";
  REQUIRE(inbox.ranks() == 1 || parts.dtype() == dtype_of<bf16>()) << "only bf16 can be summed";
  const Arguments a{inbox,
                    ids.has_value()
                        ? view<int>(ids.value(), "ids", {inbox.tokens(), inbox.ranks()}, 4)
                        : View<int, 2>{},
                    first_local,
                    locals,
                    vectors_of(rows, "outbox", {-1, -1}),
                    view<int64_t>(offsets, "offsets", {-1}, 8),
                    scatter};
  const int peers = a.offsets.size[0], room = a.rows.size[1] * (scatter ? peers : 1);
  REQUIRE(peers <= kThreads) << "at most " << kThreads << " peers are supported";
  REQUIRE(!ids.has_value() || inbox.ranks() <= 32) << "a token has at most 32 experts";
  REQUIRE(inbox.tokens() <= a.rows.size[0] &&
          (scatter ? inbox.vectors() <= room : inbox.vectors() == room))
      << "the rows do not fit the outbox";
  launch(push_kernel, {dim3(inbox.tokens(), ceil_div(room, kThreads)), kThreads}, rows.device(),
         pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(push, push);
