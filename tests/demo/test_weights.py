import random
import shutil

import pytest
import torch
from safetensors.torch import load_file

from examples.train_demo import __main__ as training
from examples.train_demo import data
from examples.train_demo.network import Network, initial_weights
from kimi_k3_vl import LLM, SamplingParams, demo
from kimi_k3_vl.cli.main import main
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.demo import tasks
from kimi_k3_vl.weights import narrow
from tests.oracle.make_checkpoint import shards

CONFIG = ModelConfig.load(demo.STORED)
DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "U8": torch.uint8}


def test_the_stored_model_is_small_enough_to_ship():
    assert sum(path.stat().st_size for path in demo.STORED.iterdir()) < 16e6


def test_the_expanded_model_has_the_tensors_of_the_published_format():
    (shard,) = demo.locate("demo").glob("*.safetensors")
    found = {name: (tuple(t.shape), t.dtype) for name, t in load_file(shard).items()}
    specs = [spec for group in shards(CONFIG.raw).values() for spec in group]
    assert found == {spec.name: (tuple(spec.shape), DTYPES[spec.dtype]) for spec in specs}


@pytest.mark.parametrize(("target", "ep"), [("tp16_moetp4ep4", "4"), ("tp16_moetp16ep1", "1")])
def test_the_demo_routes_to_each_target_on_a_gpu(target, ep, capsys):
    layout = ["--tp", "16", "--ep", ep]
    assert main(["explain", "--model", "demo", *layout, "--sm", "9.0"]) == 0
    assert target in capsys.readouterr().out


def test_mxfp4_rounds_to_the_nearest_code_of_the_smallest_scale_that_fits():
    row = torch.zeros(1, 32)
    row[0, :8] = torch.tensor([6, -5.1, 4.9, 2.6, 1.8, -1.2, 0.3, 0.2]) / 8
    stored = narrow.compress({"x.experts.0.w1.weight": row})
    assert stored["x.experts.0.w1.weight_scale"].tolist() == [[124]]
    assert stored["x.experts.0.w1.weight_packed"][0, :5].tolist() == [0xF7, 0x56, 0xA4, 0x01, 0]


def test_the_server_computes_from_the_expanded_weights_what_training_did_from_the_narrow():
    stored = narrow.decompress(load_file(demo.STORED / narrow.FILE))
    case = tasks.held_out_cases("picture", 1)[0]
    request = {"messages": case.prompt + case.script, **case.fields}
    batch = data.Encoder(demo.STORED).batch([request], 2, random.Random(0))
    with torch.no_grad():
        logits = Network(CONFIG, stored)({k: torch.tensor(v) for k, v in batch.items()})[0]
    params = SamplingParams(max_tokens=64, return_generation_logits=True)
    with LLM("demo", dtype="float32", modeling_v2="off", max_seq_len=256) as llm:
        reply = llm.chat(case.prompt, params, **case.fields).outputs[0]
    taught = batch["targets"] != data.IGNORED
    assert reply.token_ids == batch["targets"][taught].tolist()
    # Expansion also rounds to bf16.
    assert (reply.generation_logits - logits[taught]).norm() < 0.01 * logits[taught].norm()


def test_a_training_step_lowers_the_loss(monkeypatch):
    monkeypatch.setattr(training, "DEVICE", torch.device("cpu"))
    monkeypatch.setattr(data, "LENGTH", 96)
    torch.manual_seed(0)
    case = tasks.addition(random.Random(0), False)
    request = {"messages": case.prompt + case.script, "reasoning_effort": "none"}
    batch = training.on_device(data.Encoder(demo.STORED).batch([request], 2, random.Random(0)))
    step, optimizer, losses = training.make_step(Network(CONFIG, initial_weights(CONFIG)), batch)
    optimizer.set_rate(0.5)
    seen = []
    for _ in range(3):
        losses.zero_()
        step()
        seen.append(float(losses[0]))
    assert seen[2] < seen[0] / 2


def test_training_would_write_the_vocabulary_that_is_stored(tmp_path):
    shutil.copy(demo.STORED / "tokenizer_config.json", tmp_path)
    data.write_vocabulary(tmp_path, CONFIG.raw["bos_token_id"])
    name = "tiktoken.model"
    assert (tmp_path / name).read_text() == (demo.STORED / name).read_text()


def test_the_model_is_expanded_once_into_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KIMI_K3_CACHE", str(tmp_path))
    folder = demo.locate("demo")
    assert folder.is_relative_to(tmp_path)
    assert "says nothing about K3's quality" in (folder / "README.md").read_text()
    monkeypatch.delattr(narrow, "publish")
    assert demo.locate("demo") == folder


def test_a_cache_that_cannot_be_written_names_the_variable_to_set(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KIMI_K3_CACHE", str(tmp_path / "file"))
    assert main(["explain", "--model", "demo"]) == 2
    assert "set KIMI_K3_CACHE to a folder that can be written" in capsys.readouterr().err


def test_a_checkpoint_in_a_folder_called_demo_keeps_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").mkdir()
    assert demo.locate("demo").resolve() != tmp_path / "demo"
    (tmp_path / "demo" / "config.json").touch()
    assert demo.locate("demo").resolve() == tmp_path / "demo"
