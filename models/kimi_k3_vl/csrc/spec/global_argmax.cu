// A warp takes one row, with a lane for each rank.
#include "argmax.cuh"

struct Arguments {
  Inbox inbox;
  View<bf16, 2> table, embedded;
  View<int, 1> ids;
  View<float, 1> logits;
};

__global__ void __launch_bounds__(32) global_argmax_kernel(const Arguments a) {
  pdl_launch_dependents();
  pdl_wait();
  const int row = blockIdx.x, lane = threadIdx.x;
  Candidate best;
  if (lane < a.inbox.ranks()) best = Candidate::from(a.inbox.take(row, lane, 0));
  best.meet_warp();
  if (lane == 0) *a.ids.at(row) = best.id, *a.logits.at(row) = best.logit;
  for (int column = 8 * lane; column < a.table.size[1]; column += 8 * 32) {
    store16(a.embedded.at(row, column), load16(a.table.at(best.id, column)));
  }
}

void global_argmax(TensorView parts, int timeout_ms, MaybeTensor table, TensorView ids,
                   TensorView logits, MaybeTensor embedded, bool pdl) {
  const int rows = ids.size(0), width = table.has_value() ? table.value().size(1) : 0;
  const Arguments a{Inbox::of<float>(parts, timeout_ms, rows, 4),
                    view<bf16>(table, "table", {-1, width}),
                    view<bf16>(embedded, "embedded", {rows, width}),
                    view<int>(ids, "ids", {rows}, 4), view<float>(logits, "logits", {rows}, 4)};
  REQUIRE(a.inbox.ranks() <= 32) << "at most 32 ranks are supported";
  REQUIRE(width % 8 == 0) << "the table's rows must be whole 16-byte vectors";
  launch(global_argmax_kernel, {dim3(rows), 32}, ids.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(global_argmax, global_argmax);
