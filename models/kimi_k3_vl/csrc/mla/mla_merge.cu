// Merges the softmaxes that the splits of `mla_flash` saved, and gates the result.
#include "flash.cuh"

struct Arguments : Results {};

// Block (x, y) merges 32 columns of block x's sums with those of the later splits.
__global__ void __launch_bounds__(kConsumers)
    mla_merge_kernel(const __grid_constant__ Arguments a) {
  const Item item(a.pass);
  pdl_launch_dependents();
  if (item.split || item.piece.splits == 1) return;
  pdl_wait();
  float4 sums[4] = {};
  OnlineSoftmax softmax;
#pragma unroll 4
  for (int split = 0; split < item.piece.splits; ++split) {
    const auto& state = a.states[blockIdx.x + split * item.blocks_a_split];
    const auto other = reinterpret_cast<const OnlineSoftmax&>(state[kSums][threadIdx.x]);
    scale_rows(sums, softmax.raise(other.max));
    const float2 f{fast_exp2(other.max.x - softmax.max.x), fast_exp2(other.max.y - softmax.max.y)};
    softmax.sum.x += f.x * other.sum.x, softmax.sum.y += f.y * other.sum.y;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 s = sums[i], v = state[4 * blockIdx.y + i][threadIdx.x];
      sums[i] = {s.x + f.x * v.x, s.y + f.x * v.y, s.z + f.y * v.z, s.w + f.y * v.w};
    }
  }
  finish(a, item, sums, softmax, 32 * blockIdx.y);
}

// It launches nothing unless the pass finishes a piece that has several splits.
void mla_merge(TensorView pieces, TensorView expanded, TensorView states, TensorView gate,
               TensorView out, MaybeTensor lse, bool pdl) {
  const Arguments a{{pieces, expanded, states, gate, out, lse}};
  int blocks = 0;
  for (int i = 0; i < a.pass.count; ++i) {
    const Piece& piece = a.pass.pieces[i];
    if (piece.splits > 1 && is_last(piece)) {
      blocks = piece.first_block + ceil_div(piece.tokens, kTile) * a.pass.heads;
    }
  }
  if (blocks) launch(mla_merge_kernel, {dim3(blocks, kSums / 4), kConsumers}, out.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(mla_merge, mla_merge);
