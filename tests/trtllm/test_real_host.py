"""The adapter in an installed TensorRT-LLM. Run as a program, this is one launch of it."""

import importlib.metadata
import json
import os
import subprocess
import sys

import pytest
import torch

from kimi_k3_vl import routing
from kimi_k3_vl.trtllm import OWN_MODE_VARIABLE
from tests import oracle
from tests.gates import gate
from tests.runner.processes import KIMI_K3, mpiexec

CASE = "heads128"
INSTALLED = any(importlib.metadata.distributions(name="tensorrt_llm"))
pytestmark = pytest.mark.skipif(not INSTALLED, reason="needs the package tensorrt-llm")


@pytest.mark.gpu
def test_the_installed_host_has_all_that_the_adapter_uses():
    reply = subprocess.run([*KIMI_K3, "trtllm", "check"], capture_output=True, text=True)
    assert reply.returncode == 0, reply.stdout + reply.stderr


@pytest.mark.multi_gpu(16)
@pytest.mark.parametrize("target", ["tp16_moetp4ep4", "tp16_moetp16ep1"])
def test_a_target_matches_the_oracle_in_the_installed_host(target, tmp_path):
    # As a text-only checkpoint, since the host's image processor needs Moonshot's code.
    source, folder, result = oracle.checkpoint(CASE), tmp_path / CASE, tmp_path / "result.pt"
    folder.mkdir()
    for path in source.glob("model*.safetensors*"):
        (folder / path.name).symlink_to(path)
    config = json.loads((source / "config.json").read_text())["text_config"]
    (folder / "config.json").write_text(json.dumps(config))
    script = [sys.executable, "-m", "tests.trtllm.test_real_host", folder, target, result]
    subprocess.run(
        [*mpiexec(16), "trtllm-llmapi-launch", *script],
        env=os.environ | {OWN_MODE_VARIABLE: "require", routing.MODE_VARIABLE: "off"},
        cwd=oracle.HERE.parents[1],
        timeout=gate.MPI_DEADLINE_SECONDS,
        check=True,
    )
    for prompt, (ids, logits) in zip(gate.PROMPTS, torch.load(result), strict=True):
        gate.compare(ids, logits, CASE, prompt, "bfloat16")


def generate(folder, target, result):
    from tensorrt_llm import LLM, SamplingParams

    import kimi_k3_vl.trtllm.factory  # noqa: F401

    options = gate.layout_options(routing.target_mapping(target)) | {
        "skip_tokenizer_init": True,
        "gather_generation_logits": True,
        "max_batch_size": 4,
        "max_seq_len": 256,
        "kv_cache_config": {"max_tokens": 4096, "mamba_ssm_cache_dtype": "float32"},
    }
    prompts = [oracle.expected(CASE)[f"{prompt}.input_ids"].tolist() for prompt in gate.PROMPTS]
    params = SamplingParams(
        max_tokens=gate.TOKENS, temperature=0, end_id=-1, return_generation_logits=True
    )
    with LLM(folder, **options) as llm:
        replies = [output.outputs[0] for output in llm.generate(prompts, params)]
    torch.save([(list(r.token_ids), r.generation_logits.cpu()) for r in replies], result)


if __name__ == "__main__":
    generate(*sys.argv[1:])
