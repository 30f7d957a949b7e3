"""`benchmarks/projection.py`, against exchanges counted by hand and the published link times."""

import importlib
import json

import pytest

from kimi_k3_vl.config.model import ModelConfig
from tests import oracle

MODEL = oracle.HERE / "heads128"
CONFIG = ModelConfig.load(MODEL)
MOE_LAYERS = CONFIG.num_layers - CONFIG.dense_layers
# A layer sums twice, MLA gathers its latents, the experts gather and sum, and the head gathers.
DECODE_EXCHANGES = 2 * CONFIG.num_layers + CONFIG.is_kda.count(False) + 2 * MOE_LAYERS + 1


@pytest.fixture(scope="module")
def projection():
    return importlib.import_module("benchmarks.projection")


def row(target, exchanges, step, *stage_ms):
    sizes = {"step": step, "context": 1024, "ms": sum(stage_ms), "stage_ms": stage_ms}
    return {"target": target, "exchanges": exchanges} | sizes


def run(projection, folder, *rows):
    (folder / "steps.json").write_text(json.dumps(rows))
    files = [f"{folder}/steps.json", "--json", f"{folder}/out.json"]
    projection.main([*files, "--model", str(MODEL)])
    return json.loads((folder / "out.json").read_text())


def test_a_decode_step_pays_each_exchanges_latency_on_its_own_link(projection, tmp_path, capsys):
    network, staged = run(
        projection,
        tmp_path,
        row("tp16_moetp4ep4", "collectives", "1x1", 5.0),
        row("tp8_moetp8ep1", "peer memory", "1x1", 3.0, 4.0),
        row("tp16_moetp4ep4", "peer memory", "1x1", 4.0),
        row("tp8_moetp8ep1", "peer memory", "1x1", 7.0),
    )
    assert (network["exchanges"], staged["exchanges"]) == (DECODE_EXCHANGES, DECODE_EXCHANGES + 2)
    wanted = [5 + DECODE_EXCHANGES * us / 1000 for us in (27, 42)]
    assert network["projected_ms"] == pytest.approx(wanted, abs=0.002)
    wanted = [7 + (DECODE_EXCHANGES * us + 2 * hop) / 1000 for us, hop in ((3.5, 20), (3.7, 50))]
    assert staged["projected_ms"] == pytest.approx(wanted, abs=0.002)
    assert all(240 < rate < 250 for rate in staged["projected_tokens_per_s"])
    output = capsys.readouterr().out
    assert output.startswith("A projection") and "| TP8×PP2 |" in output
    assert "time it with --collectives" in output and "on 8 GPUs, not 16" in output


def test_a_sharded_cache_adds_two_exchanges_to_each_mla_layer(projection, tmp_path):
    plain = row("tp8_moetp8ep1", "peer memory", "1x1", 3.0, 4.0)
    before, after = run(projection, tmp_path, plain, plain | {"dcp_size": 8, "kv_dtype": "fp8"})
    added = 2 * CONFIG.is_kda.count(False)
    assert (after["layout"], after["exchanges"]) == (
        "TP8×PP2, DCP8, FP8",
        before["exchanges"] + added,
    )
    wanted = before["projected_ms"][0] + added * 3.5 / 1000
    assert after["projected_ms"][0] == pytest.approx(wanted, abs=0.002)


def test_a_long_prompt_sends_each_ranks_share_of_its_rows_to_the_next_stage(projection):
    deployment, models = projection.stage_models(MODEL, "tp8_moetp8ep1", 2)
    with projection.recording():
        first, last = projection.record(deployment, models, projection.Shape(1, 1024, 1024))
    rows = 1024 * CONFIG.hidden_size * 2
    blocks = -(-deployment.stages[1].layers.start // CONFIG.attn_res_block_size)
    assert (first[-1], last[-1]) == (("send", (2 + blocks) * rows // 8), ("send", 4))
    assert (first + last).count(("reduce-scatter", rows)) == 2 * CONFIG.num_layers


@pytest.mark.parametrize(
    ("kind", "nbytes", "ranks", "peer_memory", "wanted"),
    [
        ("all-reduce", 10**8, 16, False, (647, 647)),
        ("all-gather", 2 * 10**7, 16, False, (157, 157)),
        ("all-gather", 256 << 20, 8, False, (760, 760)),
        ("all-reduce", 1 << 20, 8, True, (13.1, 25.7)),
        ("send", 46 * 10**6, 8, True, (1020, 1050)),
    ],
)
def test_a_large_exchange_takes_its_published_time(
    projection, kind, nbytes, ranks, peer_memory, wanted
):
    exchange = projection.Exchange(kind, nbytes)
    assert projection.link_us(exchange, ranks, peer_memory) == pytest.approx(wanted)


def test_a_file_of_other_rows_is_refused(projection, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(projection, tmp_path, {"median_ttft_ms": 1})
    assert "cannot take rows of `bench step`" in capsys.readouterr().err
