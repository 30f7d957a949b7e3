# Architecture, call site, token tile, tiling. A tile without a line takes the line above it.
# `kimi-k3 tune --write` rewrites this file, and docs/tuning.md describes the fields.
sm_90:
  kda_in:
    8: {pipeline_kib: 116, l2_kib: 160, release_percent: 60}
    16: {pipeline_kib: 150, l2_kib: 320, pace: 8, release_percent: 60}
    64: {splits: 2, pipeline_kib: 150, l2_kib: 320, release_percent: 90}
  mla_in:
    8: {splits: 2, pipeline_kib: 150, l2_kib: 128, release_percent: 90}
    16: {splits: 8, pipeline_kib: 108, l2_kib: 160, release_percent: 90}
    32: {splits: 8, pipeline_kib: 200, l2_kib: 128}
    128: {blocks: 123, splits: 4, pipeline_kib: 108, l2_kib: 128}
  mla_query:
    8: {pace: 24, release_percent: -1}
    16: {splits: 4, pipeline_kib: 108, release_percent: -1}
    32: {splits: 4, pipeline_kib: 200, release_percent: -1}
    64: {blocks: 123, splits: 2, release_percent: -1}
    128: {splits: 4, release_percent: -1}
  mla_absorb:
    8: {l2_kib: 160, release_percent: -1}
    32: {l2_kib: 320, release_percent: -1}
    128: {release_percent: -1}
  attention_out:
    8: {blocks: 112, pipeline_kib: 104, l2_kib: 128, release_percent: -1}
    16: {blocks: 112, pipeline_kib: 108, l2_kib: 64, release_percent: -1}
    32: {blocks: 112, pipeline_kib: 108, l2_kib: 64, pace: 8}
    64: {pipeline_kib: 200, l2_kib: 128, pace: 8, release_percent: -1}
    128: {blocks: 112, pipeline_kib: 200, l2_kib: 128, pace: 8, release_percent: -1}
  dense_in:
    8: {pipeline_kib: 108}
    16: {splits: 4, pipeline_kib: 108}
  dense_out:
    8: {}
  moe_front:
    8: {splits: 2, pipeline_kib: 116, l2_kib: 128, release_percent: 90}
    16: {blocks: 123, splits: 4, pipeline_kib: 200, l2_kib: 160}
    32: {splits: 4, pipeline_kib: 108, l2_kib: 320, release_percent: 60}
    128: {splits: 4, pipeline_kib: 108, l2_kib: 320, release_percent: 90}
  moe_tail:
    8: {blocks: 112, pipeline_kib: 108, l2_kib: 128, release_percent: -1}
    16: {blocks: 112, pipeline_kib: 150, l2_kib: 128, release_percent: -1}
    32: {blocks: 112, pipeline_kib: 108, l2_kib: 64, pace: 8, release_percent: -1}
    64: {blocks: 112, pipeline_kib: 150, l2_kib: 160, pace: 48, release_percent: 60}
    128: {blocks: 112, pipeline_kib: 200, l2_kib: 160, pace: 48, release_percent: -1}
  head:
    8: {pipeline_kib: 108}
    16: {splits: 2, pipeline_kib: 160}
  draft_qkv:
    8: {splits: 2}
    16: {splits: 8}
  draft_out:
    8: {}
    16: {blocks: 112}
  draft_gate_up:
    8: {splits: 2, pipeline_kib: 116}
    16: {splits: 8, pipeline_kib: 108}
  draft_down:
    8: {pipeline_kib: 100}
    16: {blocks: 112, pipeline_kib: 108}
  draft_head:
    8: {pipeline_kib: 108}
    16: {splits: 2, pipeline_kib: 160}
  draft_markov:
    8: {}
  draft_fc:
    8: {}
    16: {splits: 2}
  draft_context_kv:
    8: {splits: 2}
    16: {splits: 8}
