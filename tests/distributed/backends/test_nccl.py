"""The path that a cluster takes: ranks as processes, NCCL, and its rounding."""

import functools
import re

import httpx
import pytest
import torch

from kimi_k3_vl import LLM
from kimi_k3_vl.distributed.backends import in_process
from tests import oracle
from tests.gates import gate
from tests.oracle import drafters
from tests.runner import support
from tests.runner.processes import KIMI_K3, mpiexec, started
from tests.server.support import complete, metrics

CASE = "heads128"
WANT = oracle.expected(CASE)


@pytest.mark.gpu
@pytest.mark.timeout(240)
@pytest.mark.parametrize("shards", [1, 2], ids=["whole cache", "sharded cache"])
def test_two_stages_serve_over_nccl_in_graphs_with_a_drafter(shards, tmp_path, monkeypatch):
    """NCCL lets ranks share a GPU if each claims a host of its own, and then uses sockets."""
    for name, value in {"SOCKET_IFNAME": "lo", "IB_DISABLE": "1", "NET": "Socket"}.items():
        monkeypatch.setenv(f"NCCL_{name}", value)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    drafter = drafters.fitted("dspark", oracle.HERE / CASE, tmp_path)
    options = tmp_path / "options.yml"
    options.write_text(
        f"speculative_config: {drafter}\nmodeling_v2: 'off'\nmax_batch_size: 2\nmax_seq_len: 256\n"
        "max_num_tokens: 96\ncuda_graph_config: {batch_sizes: [2], num_tokens: [96]}\n"
    )
    serve = [*KIMI_K3, "serve", oracle.checkpoint(CASE), "--port", 0, "--config", options]
    serve += ["--tp_size", 2, "--pp_size", 2, "--set", f"decode_context_parallel_size={shards}"]
    ranks = [[":", "-n", 1, "env", f"NCCL_HOSTID=host{rank}", *serve] for rank in range(4)]
    with started([mpiexec(1)[0], *sum(ranks, [])[1:]]) as process:  # noqa: RUF017
        log = ""
        while not (address := re.search(rf"serving {CASE} at (\S+)", log)):
            log += (line := process.stdout.readline())
            assert line, log
        assert "4 MPI ranks over NCCL" in log
        with httpx.Client(base_url=address[1], timeout=120, trust_env=False) as client:
            prompts = [support.prompt_ids(CASE, name) for name in gate.PROMPTS]
            body = complete(client, prompt=prompts, max_tokens=8, ignore_eos=True, logprobs=0)
            counts = metrics(client)
        process.terminate()
        process.wait(60)
    steps = {name.split()[-1] for name, count in counts.items() if "steps" in name and count}
    assert "graph_cycle" in steps and steps & {"prefill_graph", "mixed_graph", "mixed_graph_cycle"}
    for name, choice in zip(gate.PROMPTS, body["choices"], strict=True):
        ids, margins = (WANT[f"{name}.greedy_{key}"] for key in ("ids", "margin"))
        want = WANT[f"{name}.greedy_logits"].log_softmax(1)
        pairs = zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
        for place, (token, logprob) in enumerate(pairs):
            assert logprob == pytest.approx(float(want[place, token]), abs=0.3)
            if token != ids[place]:  # What follows belongs to another sequence.
                assert place and margins[place] < gate.BF16_NEAR_TIE
                break


def sum_around_a_ring(parts):
    """As NCCL's ring does, this rounds to the tensors' own type after every hop."""
    return functools.reduce(torch.add, list(parts))


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["tp8_moetp8ep1", "tp16_moetp4ep4"])
def test_bf16_sums_that_round_at_every_hop_stay_within_the_oracles_limits(target, monkeypatch):
    monkeypatch.setattr(in_process, "sum_in_rank_order", sum_around_a_ring)
    options = support.target_options(target) | support.SMALL_CACHE
    with LLM(oracle.checkpoint(CASE), allreduce_strategy="nccl", **options) as llm:
        prompts = [support.prompt_ids(CASE, name) for name in gate.PROMPTS]
        results = llm.generate(prompts, support.greedy(gate.TOKENS))
    for name, (reply,) in zip(gate.PROMPTS, (result.outputs for result in results), strict=True):
        gate.compare(reply.token_ids, reply.generation_logits, CASE, name, "bfloat16")
