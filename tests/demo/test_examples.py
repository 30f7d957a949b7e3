"""The manual's Python examples run as they are printed, with the demo as their model."""

import pytest
from PIL import Image

from tests.test_manual import ROOT, blocks


def run_example(page, number, replacements=()):
    """Returns the example's variables."""
    code, variables = blocks(ROOT / "docs" / f"{page}.md", "python")[number], {"path": "demo"}
    for old, new in replacements:
        assert old in code
        code = code.replace(old, new)
    exec(code, variables)
    return variables


def test_the_example_of_generate_runs_a_target_and_returns_its_logits():
    variables = run_example("python", 0, [("max_tokens=16", "max_tokens=2")])
    assert variables["reply"].generation_logits.shape == (2, 768)


def test_the_example_of_chat_sends_its_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (56, 56), "white").save("chart.png")
    (output,) = run_example("python", 1)["result"].outputs
    assert output.message["role"] == "assistant" and output.finish_reason == "stop"


@pytest.mark.parametrize(
    ("page", "package", "answer"),
    [
        ("chat", "openai", lambda reply: reply.choices[0].message.content),
        ("responses", "openai", lambda reply: reply.output_text),
        ("messages", "anthropic", lambda reply: reply.content[-1].text),
    ],
)
def test_each_apis_example_gets_an_answer_through_its_vendors_package(port, page, package, answer):
    pytest.importorskip(package)
    server = [("localhost:8000", f"127.0.0.1:{port}"), ('"unused"', '"secret"')]
    assert answer(run_example(page, 0, server)["reply"]).startswith("I am a demonstration model.")
