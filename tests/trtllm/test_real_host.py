"""The adapter in an installed TensorRT-LLM. Run as a program, this is one launch of it."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress

import httpx
import pytest
import torch

from kimi_k3_vl import routing
from kimi_k3_vl.trtllm import OWN_MODE_VARIABLE
from tests import oracle
from tests.gates import gate
from tests.runner.processes import KIMI_K3

CASE = "heads128"
# The host's ranks form one world only under the Open MPI that it was built with.
MPIRUN = [os.environ.get("KIMI_K3_TRTLLM_MPIRUN"), "-n", "16", "--allow-run-as-root"]
pytestmark = pytest.mark.outside_data("KIMI_K3_TRTLLM_MPIRUN")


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
    modes = f"{OWN_MODE_VARIABLE}=require", f"{routing.MODE_VARIABLE}=off"
    subprocess.run(
        [*MPIRUN, "env", *modes, "trtllm-llmapi-launch", *script],
        cwd=oracle.HERE.parents[1],
        timeout=gate.MPI_DEADLINE_SECONDS,
        check=True,
    )
    for prompt, (ids, logits) in zip(gate.PROMPTS, torch.load(result), strict=True):
        gate.compare(ids, logits, CASE, prompt, "bfloat16")


@pytest.mark.multi_gpu(16)
@pytest.mark.outside_data("KIMI_K3_MODEL")
def test_the_published_checkpoint_answers_through_the_documented_command():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        *MPIRUN, "env", f"{routing.MODE_VARIABLE}=require", *KIMI_K3, "trtllm", "launch",
        "trtllm-llmapi-launch", "trtllm-serve", os.environ["KIMI_K3_MODEL"], "--port", str(port),
        "--config", oracle.HERE.parents[1] / "examples" / "tp16_moetp4ep4.yaml",
    ]  # fmt: skip
    body = {"model": "k3", "prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}
    with subprocess.Popen(command) as host, httpx.Client(timeout=60) as client:
        try:
            reply = None
            while reply is None and host.poll() is None:
                time.sleep(10)
                with suppress(httpx.TransportError):
                    reply = client.post(f"http://127.0.0.1:{port}/v1/completions", json=body)
        finally:
            host.terminate()
    assert reply is not None, "the host ended before it answered"
    assert "Paris" in reply.json()["choices"][0]["text"]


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
