"""The settings and the reports that docs/speculation.md describes, on the demo's drafters."""

import json
import logging
import shutil

import pytest

from kimi_k3_vl import LLM, ConfigError, SamplingParams, demo
from kimi_k3_vl.config.drafter import STREAM_VARIABLE
from tests.server.support import metrics, serving

QUESTION = [{"role": "user", "content": "What is 347 + 58?"}]
GREEDY = SamplingParams(temperature=0, max_tokens=60)


def speculating(drafter="demo-dspark", **settings):
    config = {"decoding_type": "DSpark", "speculative_model": str(drafter), **settings}
    return LLM("demo", dtype="float32", max_seq_len=256, speculative_config=config)


@pytest.fixture(scope="module")
def llm():
    with speculating(max_concurrency=1) as llm:
        yield llm


def test_a_step_with_more_requests_than_max_concurrency_has_no_drafts(llm):
    (alone,) = llm.chat(QUESTION, GREEDY).outputs
    pair = [result.outputs[0] for result in llm.chat([QUESTION] * 2, GREEDY)]
    assert alone.acceptance.cycles > 0
    assert [(out.token_ids, out.acceptance.cycles) for out in pair] == [(alone.token_ids, 0)] * 2


def test_usage_and_the_metrics_count_the_same_drafts(llm):
    with serving(llm.engine) as http:
        body, before = {"messages": QUESTION, "temperature": 0}, metrics(http)
        usage = http.post("/v1/chat/completions", json=body).json()["usage"]
        counts = {name: value - before.get(name, 0) for name, value in metrics(http).items()}
    details = usage["completion_tokens_details"]
    cycles = details["prediction_cycles"]
    accepted, rejected = (details[f"{k}_prediction_tokens"] for k in ("accepted", "rejected"))
    assert accepted + rejected == 7 * cycles
    assert 0 < accepted < usage["completion_tokens"] <= 1 + cycles + accepted
    names = "draft_cycles_total", "draft_tokens_accepted_total", "draft_tokens_rejected_total"
    assert [counts[f"kimi_k3_{name}"] for name in names] == [cycles, accepted, rejected]


def test_the_variable_beats_the_config_which_beats_the_default_stream(
    tmp_path, monkeypatch, caplog
):
    def ask(key, variable):
        (folder / "config.json").write_text(json.dumps(config | {"aux_hidden_stream": key}))
        monkeypatch.setenv(STREAM_VARIABLE, variable)
        caplog.clear()
        with caplog.at_level(logging.INFO), speculating(folder) as llm:
            return llm.chat(QUESTION, GREEDY).outputs[0], caplog.text

    folder = shutil.copytree(demo.DRAFTERS["demo-dspark"], tmp_path / "drafter")
    config = json.loads((folder / "config.json").read_text())
    del config["dflash_config"]["aux_hidden_stream"]
    by_default, log = ask(None, "")
    assert "(the default of its format)" in log
    prefix, log = ask("prefix", "")
    assert "the prefix (set by aux_hidden_stream)" in log
    mixture, log = ask("prefix", "1")
    assert f"the mixture (set by {STREAM_VARIABLE})" in log
    # The drafter was trained on the mixture. The wrong stream costs acceptance, and nothing else.
    assert by_default.token_ids == prefix.token_ids == mixture.token_ids
    assert mixture.acceptance.length > prefix.acceptance.length
    with pytest.raises(ConfigError, match="must be 0 or 1"):
        ask(None, "yes")
