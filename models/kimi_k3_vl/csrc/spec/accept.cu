// A warp takes one request, with a lane for each row.
#include "common.cuh"

struct Arguments {
  View<int, 2> ids, chosen, out;
  View<int, 1> starts;
  int period;
};

__global__ void __launch_bounds__(32) accept_kernel(const Arguments a) {
  pdl_wait();
  pdl_launch_dependents();
  const int request = blockIdx.x, row = threadIdx.x, rows = a.ids.size[1];
  const int chosen = row < rows ? *a.chosen.at(request, row) : 0;
  const bool goes_on = row + 1 < rows && *a.ids.at(request, row + 1) == chosen &&
                       !(a.period && (*a.starts.at(request) + row + 1) % a.period == 0);
  const int kept = __ffs(__ballot_sync(kWholeWarp, !goes_on));
  if (row + 1 != kept) return;
  *a.out.at(0, request) = chosen;
  *a.out.at(1, request) = rows - kept;
  *a.out.at(2, request) = kept;
}

void accept(TensorView ids, TensorView chosen, TensorView starts, int period, TensorView out,
            bool pdl) {
  const int requests = ids.size(0), rows = ids.size(1);
  REQUIRE(rows <= 32) << "at most 32 rows are supported";
  const Arguments a{
      view<int>(ids, "ids", {requests, rows}, 4), view<int>(chosen, "chosen", {requests, rows}, 4),
      view<int>(out, "out", {3, requests}, 4), view<int>(starts, "starts", {requests}, 4), period};
  launch(accept_kernel, {dim3(requests), 32}, out.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(accept, accept);
