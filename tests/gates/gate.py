"""What a gate checks: the oracle's logits, generated through `LLM` by the model that it names."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch

from kimi_k3_vl import LLM, SamplingParams, routing
from tests import oracle
from tests.gates.padding import checkpoint_for

PROMPTS = ("short", "long")
TOKENS = 8
MPI_DEADLINE_SECONDS = 600
BF16_NEAR_TIE = 0.4  # the oracle itself, in bf16, departs from its greedy ids at such margins


def check(target, case, dtype, scratch, mpi=False):
    """Prefill takes the generic path, and the steps after it the target's decode path. In one
    process, a target of fewer than 16 ranks runs as two pipeline stages."""
    mapping = routing.target_mapping(target)
    mapping = replace(mapping, pp_size=2 if mapping.tp_size < 16 and not mpi else 1)
    options = {"modeling_v2": "require", "dtype": dtype}
    assert check_mapping(mapping, case, options, scratch, mpi) == target


def check_mapping(mapping, case, options, scratch, mpi):
    """Returns the name of the model that ran."""
    options = options | layout_options(mapping)
    folder, result = checkpoint_for(case, mapping, scratch), scratch / "result.pt"
    arguments = [str(folder), case, json.dumps(options), str(result)]
    if mpi:
        mpiexec = Path(sys.executable).with_name("mpiexec")
        launcher = [mpiexec if mpiexec.exists() else "mpiexec", "-n", str(mapping.tp_size)]
        command = [*launcher, sys.executable, "-m", __name__, *arguments]
        subprocess.run(
            command, cwd=oracle.HERE.parents[1], timeout=MPI_DEADLINE_SECONDS, check=True
        )
    else:
        generate(*arguments)
    name, replies = torch.load(result)
    for prompt, (ids, logits) in zip(PROMPTS, replies, strict=True):
        compare(ids, logits, case, prompt, options["dtype"])
    return name


def layout_options(mapping):
    return {
        "tensor_parallel_size": mapping.tp_size,
        "pipeline_parallel_size": mapping.pp_size,
        "moe_tensor_parallel_size": mapping.moe_tp_size,
        "moe_expert_parallel_size": mapping.moe_ep_size,
    }


def generate(folder, case, options, result):
    prompts = [oracle.expected(case)[f"{prompt}.input_ids"].tolist() for prompt in PROMPTS]
    params = SamplingParams(
        max_tokens=TOKENS, temperature=0, ignore_eos=True, return_generation_logits=True
    )
    with LLM(folder, max_batch_size=len(prompts), max_seq_len=256, **json.loads(options)) as llm:
        replies = [output.outputs[0] for output in llm.generate(prompts, params)]
        name = llm.engine.worker.name
    torch.save((name, [(reply.token_ids, reply.generation_logits) for reply in replies]), result)


def compare(ids, logits, case, prompt, dtype):
    want_ids, want, margins = (
        oracle.expected(case)[f"{prompt}.greedy_{key}"][:TOKENS]
        for key in ("ids", "logits", "margin")
    )
    if dtype == "float32":
        oracle.assert_rows_within(logits, want, oracle.FP32_LIMIT)
        assert ids == want_ids.tolist()
        return
    # Rows after a token that differs belong to another sequence.
    last = next((i for i in range(TOKENS) if ids[i] != want_ids[i]), TOKENS - 1)
    assert ids[last] == want_ids[last] or margins[last] < BF16_NEAR_TIE
    assert last > 0, "no decode step can be compared"
    oracle.assert_rows_within(logits[:1], want[:1], worst=0.03)
    oracle.assert_rows_within(logits[1 : last + 1], want[1 : last + 1], worst=0.30, median=0.02)


if __name__ == "__main__":
    generate(*sys.argv[1:])
