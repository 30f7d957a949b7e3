// Absorbed attention over a split of each request's pages. The height of `sums` picks the kernel.
#include "attend_narrow.cuh"
#include "attend_wide.cuh"

template <class Element>
void attend(const AttendArguments& a, bool portable, DLDevice device, bool pdl) {
  const int rows = a.splitting.tile_rows();
  if (rows == wide::kRows) return wide::attend<Element>(a, portable, device, pdl);
  (rows == 8 ? narrow::attend<Element, 1> : narrow::attend<Element, 2>)(a, device, pdl);
}

// `portable` takes the form that Blackwell runs, so that Hopper can test it.
void mla_attend(TensorView absorbed, TensorView q_pe, double scale, TensorView pages,
                int page_offset, TensorView page_table, TensorView kv_lens, Shape contexts,
                Shape token_shard, TensorView sums, TensorView lse, int multiprocessors,
                bool portable, bool pdl) {
  const int tokens = absorbed.size(0), heads = absorbed.size(1);
  const int blocks = sums.size(0), rows = sums.size(1);
  REQUIRE(rows == 8 || rows == 16 || rows == wide::kRows) << "no kernel takes " << rows << " rows";
  const TokenShard shard(token_shard);
  const AttendArguments a{
      Paging(pages, page_offset, page_table, kv_lens.size(0), shard),
      view<bf16>(absorbed, "absorbed", {tokens, heads, kLatent}),
      view<bf16>(q_pe, "q_pe", {tokens, heads, kCacheRow - kLatent}),
      view<float>(sums, "sums", {blocks, rows, kLatent}),
      view<float>(lse, "lse", {blocks, rows}),
      float(scale * M_LOG2E),
      Splitting(Requests(kv_lens, contexts, tokens), shard, heads, rows, blocks, multiprocessors)};
  (a.paging.is_fp8() ? attend<e4m3> : attend<bf16>)(a, portable, sums.device(), pdl);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(mla_attend, mla_attend);
