"""The demo model's drafters, gated on accuracy and acceptance length."""

import pytest

from examples import train_drafters
from kimi_k3_vl import LLM, SamplingParams, demo
from kimi_k3_vl.cli.client import Client
from kimi_k3_vl.demo import tasks
from tests.gates import accuracy
from tests.server.support import metrics, serving

each_drafter = pytest.mark.parametrize("drafter", demo.DRAFTERS)


@each_drafter
def test_a_drafter_is_accepted_on_the_generic_model(drafter):
    accuracy.check_drafter(drafter, accuracy.BRIEF, dtype="float32")


@pytest.mark.parametrize(
    ("drafter", "partition"), [("demo-dspark", [2, 3]), ("demo-dflash", [1, 3, 1])]
)
def test_across_stages_a_drafter_gives_plain_decodings_replies_and_is_accepted_as_often(
    drafter, partition
):
    """Both drafters tap the mixtures after layers 1, 3 and 4, so a tap lies on a boundary."""
    cases = [case for name in ("weather", "recall") for case in tasks.held_out_cases(name, 1)]

    def ask(**options):
        options |= {"dtype": "float32", "modeling_v2": "off", "max_seq_len": 512}
        with LLM("demo", **options) as llm, serving(llm.engine) as http:
            client = Client(http.base_url.host, http.base_url.port)
            replies = [
                client.complete(c.prompt, temperature=0, max_tokens=99, logprobs=True, **c.fields)
                for c in cases
            ]
            tokens = [[t["token"] for t in r["choices"][0]["logprobs"]["content"]] for r in replies]
            counts = [reply["usage"]["completion_tokens"] for reply in replies]
            return (tokens, counts), client.take_acceptance_length()

    kind = {"demo-dspark": "DSpark", "demo-dflash": "DFlash"}[drafter]
    drafting = {"speculative_config": {"decoding_type": kind, "speculative_model": drafter}}
    (plain, _), (_, length) = ask(), ask(**drafting)
    staged = ask(pipeline_parallel_size=len(partition), pp_partition=partition, **drafting)
    assert staged == (plain, pytest.approx(length, abs=0.1))
    assert length > 2


@pytest.mark.gpu
@each_drafter
def test_a_drafter_is_accepted_on_the_targets_kernels(drafter, capsys):
    target, stages = ("tp16_moetp4ep4", 1) if drafter == "demo-dspark" else ("tp8_moetp8ep1", 2)
    graphs = {"batch_sizes": [1, accuracy.NARROW], "enable_padding": True}
    with capsys.disabled():
        accuracy.check_drafter(
            drafter, 20, target, cuda_graph_config=graphs, pipeline_parallel_size=stages
        )


def test_a_grammar_gives_plain_decodings_replies_and_a_repeat_the_same_acceptance():
    (weather,) = tasks.held_out_cases("weather", 1)
    choice = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [405, "x"]}}}
    requests = [  # In the first the drafts suit the grammar. In the second, few do.
        (weather.prompt, weather.fields | {"tool_choice": "required"}),
        ([{"role": "user", "content": "What is 347 + 58?"}], {"response_format": choice}),
    ]

    def ask(client):
        replies = [client.complete(m, temperature=0, max_tokens=99, **f) for m, f in requests]
        said = [reply["choices"][0]["message"] for reply in replies]
        said[0] = said[0]["tool_calls"][0]["function"]
        return said, [reply["usage"]["completion_tokens"] for reply in replies]

    options = {"dtype": "float32", "modeling_v2": "off", "max_seq_len": 512}
    with LLM("demo", **options) as llm, serving(llm.engine) as http:
        want = ask(Client(http.base_url.host, http.base_url.port))
    options["speculative_config"] = {"decoding_type": "DSpark", "speculative_model": "demo-dspark"}
    options["pipeline_parallel_size"] = 2
    with LLM("demo", **options) as llm, serving(llm.engine) as http:
        client = Client(http.base_url.host, http.base_url.port)
        first, second = ((ask(client), client.take_acceptance_length()) for _ in range(2))
        reported = metrics(http)["kimi_k3_acceptance_length"]
    assert first == second == (want, pytest.approx(reported))
    assert reported > 2


def test_the_training_script_writes_a_drafter_that_an_engine_takes(tmp_path):
    train_drafters.main(tmp_path, ["demo-dflash"], conversations=16, steps=1, seed=0)
    config = {"decoding_type": "DFlash", "speculative_model": str(tmp_path / "dflash")}
    with LLM("demo", dtype="float32", max_seq_len=128, speculative_config=config) as llm:
        (output,) = llm.generate([1, 2], SamplingParams(max_tokens=3, ignore_eos=True)).outputs
    assert output.acceptance.cycles > 0
