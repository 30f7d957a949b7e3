"""The demo model's drafters, gated on accuracy and acceptance length."""

import pytest

from kimi_k3_vl import LLM, demo
from kimi_k3_vl.cli.client import Client
from kimi_k3_vl.demo import tasks
from tests.gates import accuracy
from tests.server.support import metrics, serving

each_drafter = pytest.mark.parametrize("drafter", demo.DRAFTERS)


@each_drafter
def test_a_drafter_is_accepted_on_the_generic_model(drafter):
    accuracy.check_drafter(drafter, accuracy.BRIEF, dtype="float32")


@pytest.mark.gpu
@each_drafter
def test_a_drafter_is_accepted_on_the_targets_kernels(drafter, capsys):
    graphs = {"batch_sizes": [1, accuracy.NARROW], "enable_padding": True}
    with capsys.disabled():
        accuracy.check_drafter(drafter, 20, "tp16_moetp4ep4", cuda_graph_config=graphs)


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
    with LLM("demo", **options) as llm, serving(llm.engine) as http:
        client = Client(http.base_url.host, http.base_url.port)
        first, second = ((ask(client), client.take_acceptance_length()) for _ in range(2))
        reported = metrics(http)["kimi_k3_acceptance_length"]
    assert first == second == (want, pytest.approx(reported))
    assert reported > 2
