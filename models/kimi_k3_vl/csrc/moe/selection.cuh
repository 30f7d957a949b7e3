// What a kernel that chooses experts reads and writes.
#pragma once

#include "expert_groups.cuh"
#include "lamport.cuh"

struct Selection {
  Inbox inbox;
  View<float, 1> bias;
  float scale;
  int latent_vectors;     // These come before the logits in each rank's part.
  const int* real_rows;   // Later rows are padding. If it is null, all rows are real.
  View<int, 1> arrivals;  // It counts the finished tokens, and then each token's readers.
  View<bf16, 2> latent;
  View<int, 2> ids;
  View<float, 2> weights;
  Groups groups;

  static Selection of(TensorView parts, int timeout_ms, TensorView bias, double scale,
                      int first_local, int locals, MaybeTensor real_rows, TensorView arrivals,
                      MaybeTensor latent, TensorView ids, TensorView weights,
                      TensorView group_experts, TensorView group_pairs) {
    const int tokens = ids.size(0), top_k = ids.size(1), experts = bias.size(0);
    const int width = latent.has_value() ? latent.value().size(1) : 0, ranks = parts.size(1);
    const int latent_share = 8 * ceil_div(width, 8 * ranks),
              router_share = 8 * ceil_div(experts, 8 * ranks);
    const int groups = group_pairs.size(0);
    REQUIRE(experts <= kMaxExperts && top_k <= std::min(experts, kMaxTopK))
        << "the top " << top_k << " of " << experts << " experts is not supported";
    REQUIRE(ids.IsContiguous() && group_pairs.IsContiguous()) << "the plan must be contiguous";
    REQUIRE(!groups || tokens < arrivals.size(0)) << "`arrivals` needs a counter for each token";
    return {
        Inbox::of<float>(parts, timeout_ms, tokens, latent_share + router_share),
        view<float>(bias, "bias", {experts}),
        float(scale),
        latent_share / 4,
        real_rows.has_value() ? view<int>(real_rows.value(), "real_rows", {1}, 4).data : nullptr,
        view<int>(arrivals, "arrivals", {-1}, 4),
        view<bf16>(latent, "latent", {tokens, width}),
        view<int>(ids, "ids", {tokens, top_k}, 4),
        view<float>(weights, "weights", {tokens, top_k}, 4),
        {first_local, locals, view<int>(group_experts, "group_experts", {1 + groups}, 4),
         view<int>(group_pairs, "group_pairs", {groups, kGroup})}};
  }

  __device__ int top_k() const { return ids.size[1]; }
  __device__ bool is_padding(int token) const { return real_rows && token >= *real_rows; }

  // These give the place in the inbox of a token's n-th vector of logits, or of its latent.
  __device__ uint4* logits_at(int token, int n) const {
    const int each = inbox.vectors() - latent_vectors;
    return inbox.parts.at(token, n / each, latent_vectors + n % each);
  }

  __device__ uint4* latent_at(int token, int n) const {
    return inbox.parts.at(token, n / latent_vectors, n % latent_vectors);
  }

  // Several blocks read a token's part of the inbox, and only the last of them may reset it. One
  // thread of each calls this once its block has read.
  __device__ unsigned earlier_readers(int token, int readers) const {
    return atomicInc(reinterpret_cast<unsigned*>(arrivals.at(1 + token)), readers - 1);
  }
};
