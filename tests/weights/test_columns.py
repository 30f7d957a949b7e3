"""A column slice is far smaller than a disk page, so the ranks share out the rows to read."""

import math
from bisect import bisect_left

import pytest

from kimi_k3_vl import LLM, SamplingParams
from kimi_k3_vl.weights import columns, shard
from kimi_k3_vl.weights.safetensors import ShardFile, open_folder
from tests import oracle

WANT = oracle.expected("tiny")
SPLIT = "experts.", "o_proj", "down_proj", "up_proj", "gate_proj", "q_proj", "lm_head"


@pytest.mark.parametrize(("ranks", "groups"), [(16, 1), (8, 4)])
def test_the_ranks_together_read_each_byte_of_a_split_matrix_once(ranks, groups, monkeypatch):
    read, reading = [], ShardFile.read_into

    def noting(file, out, offset):
        read.append((file.path.name, offset, out.nbytes))
        reading(file, out, offset)

    monkeypatch.setattr(ShardFile, "read_into", noting)
    # These make the experts go in several batches, and each batch in several all-gathers.
    monkeypatch.setattr(shard, "_EXPERT_WEIGHTS_AT_ONCE", 10_000)
    monkeypatch.setattr(columns, "_GATHERED_BYTES", 20_000)
    folder = oracle.checkpoint("tiny")
    layout = {"tensor_parallel_size": ranks, "moe_expert_parallel_size": groups}
    with LLM(folder, dtype="float32", **layout) as llm:
        params = SamplingParams(max_tokens=1, return_generation_logits=True)
        reply = llm.generate([WANT["short.input_ids"].tolist()], params)[0].outputs[0]
    oracle.assert_rows_within(reply.generation_logits, WANT["short.logits"][-1:], oracle.FP32_LIMIT)
    tensors = {n: t for n, t in open_folder(folder).items() if any(word in n for word in SPLIT)}
    assert any(name.endswith("w2.weight_packed") for name in tensors)
    read.sort()
    for name, tensor in tensors.items():
        size = math.prod(tensor.shape) * (1 if tensor.dtype == "U8" else 2)
        edges = (bisect_left(read, (tensor.file.path.name, tensor.offset + n)) for n in (0, size))
        assert sum(count for _, _, count in read[slice(*edges)]) == size, name
