"""The demo model as people meet it: the first run, the commands, and the openai package."""

import io
import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from kimi_k3_vl.cli.main import main
from kimi_k3_vl.ops.kda.kda_decode import KdaCore
from tests.gates import accuracy


@pytest.fixture
def command(port, capsys, monkeypatch):
    """Runs `kimi-k3` against the server, and gives its status, output and errors."""

    def run(*arguments, typed=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        server = ["--host", "127.0.0.1", "--port", str(port), "--api_key", "secret"]
        return main([arguments[0], *server, *map(str, arguments[1:])]), *capsys.readouterr()

    return run


def test_the_first_run_answers_each_question_through_a_target():
    example = Path(__file__).parents[2] / "examples" / "first_run.py"
    output = subprocess.check_output([sys.executable, example], text=True, timeout=280)
    assert "target tp16_moetp4ep4 on cpu" in output
    for line in (
        "(thinking) Ones: 7+8=15. Tens: 4+5+1=10. Hundreds: 3+0+1=4.",
        "347 + 58 = 405",
        "The code for apple is 4821.",
        "A blue triangle.",
        '(calling) get_weather {"city": "Oslo"}',
        "It is -3 degrees and snowy in Oslo.",
    ):
        assert line in output.splitlines()


def test_generate_prints_json_for_each_prompt_and_stops_the_content_only(capsys):
    prompts = ["--prompt", "What is 347 + 58?", "--prompt", "What is 2 + 3?"]
    options = ["--chat", "--json", "--stop", "=", "--temperature", "0", "--set", "dtype=float32"]
    assert main(["generate", "demo", *prompts, *options]) == 0
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert (first["text"], second["text"], first["finish_reason"]) == (
        "347 + 58 ",
        "2 + 3 ",
        "stop",
    )
    assert first["message"]["reasoning_content"].startswith("Ones: 7+8=15.")


def test_generate_prints_the_answer(capsys):
    assert (
        main(["generate", "demo", "--prompt", "What is 347 + 58?", "--set", "dtype=float32"]) == 0
    )
    assert capsys.readouterr().out == "347 + 58 = 405\n"


def test_the_openai_package_streams_a_whole_tool_round_trip(port):
    openai = pytest.importorskip("openai")
    client = openai.OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1",
        api_key="secret",
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    parameters |= {"required": ["city"], "additionalProperties": False}
    function = {"name": "get_weather", "parameters": parameters, "strict": True}
    messages = [{"role": "user", "content": "What is the weather in Cape Town?"}]

    def turn():
        tools = [{"type": "function", "function": function}]
        with client.chat.completions.stream(
            model="demo", messages=messages, tools=tools, temperature=0
        ) as stream:
            assert sum(event.type == "chunk" for event in stream) > 5
            return stream.get_final_completion().choices[0]

    first = turn()
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Cape Town"}
    report = json.dumps({"temperature": 27, "sky": "windy"})
    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": report}]
    second = turn()
    assert second.finish_reason == "stop"
    assert second.message.content == "It is 27 degrees and windy in Cape Town."


def test_chat_remembers_earlier_turns_until_it_is_cleared(command):
    question = "What is the code for fox?\r\n"
    typed = f"The code for fox is 9035.\r\n\r\n{question}/clear\n{question}/quit\nHello\n"
    status, out, _ = command("chat", "--reasoning_effort", "none", "--temperature", 0, typed=typed)
    noted, recalled, forgotten = out.splitlines()
    assert (status, noted, recalled) == (0, "Noted.", "The code for fox is 9035.")
    assert forgotten.startswith("I am a demonstration model.")


def test_chat_sends_a_picture_and_goes_on_after_a_bad_one_or_a_refusal(command, tmp_path):
    image = Image.new("RGB", (640, 480), "white")
    ImageDraw.Draw(image).ellipse((200, 100, 500, 400), "green")
    image.save(photo := tmp_path / "my photo.jpg")
    typed = f"/image {__file__}\n{'z' * 600}\n/image {photo}\nWhat is in this image?\n"
    status, out, errors = command("chat", "--temperature", 0, typed=typed)
    assert out == "(thinking) The shape is a circle, and it is green.\nA green circle.\n"
    assert status == 2
    assert "is not a PNG, JPEG, WebP or GIF image" in errors
    assert "answered 400: This model's maximum context length is 512 tokens" in errors


def test_eval_scores_every_demo_task_by_default(command):
    status, out, _ = command("eval", "--num_samples", 1, "--json", "--min_accuracy", 95)
    assert status == 0
    assert list(map(json.loads, out.splitlines())) == [
        {"task": task, "right": 1, "total": 1, "accuracy": 100}
        for task in ("addition", "recall", "weather", "picture", "other")
    ]


def test_eval_scores_a_gsm8k_file_and_fails_below_the_bar(command, tmp_path):
    rows = [("What is 999 + 251?", "So...\n#### 1,250"), ("What is 2 + 2?", "#### 5")]
    path = tmp_path / "test.jsonl"
    path.write_text("\n".join(json.dumps({"question": q, "answer": a}) for q, a in rows))
    options = ["--reasoning_effort", "none", "--min_accuracy", 51, "--show_wrong"]
    status, out, errors = command("eval", "--gsm8k", path, *options)
    assert (status, out.split()) == (1, ["gsm8k", "1", "of", "2", "50.0%"])
    assert "expected 5, got '2 + 2 = 4'" in errors


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--api_key", "wrong"], "answered 401: send this server's API key"),
        (["--num_samples", 0], "--num_samples must be from 1"),
        (["--host", "http://localhost:8000"], "not the URL"),
        (["--gsm8k", "absent.jsonl"], "cannot read absent.jsonl"),
    ],
)
def test_eval_names_the_cause_of_a_failure(command, arguments, cause):
    status, _, errors = command("eval", *arguments)
    assert status == 2
    assert cause in errors


def test_a_client_says_when_nothing_is_listening(command):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        status, _, errors = command("chat", "--port", unused.getsockname()[1])
    assert status == 2
    assert "is `kimi-k3 serve` running there?" in errors


def test_a_kda_layer_that_never_forgets_fails_the_gate(tmp_path, monkeypatch):
    def gate():
        short = {"reasoning_effort": "none", "max_tokens": 24}
        accuracy.check_briefly("tp16_moetp4ep4", tmp_path, ["addition"], **short)

    gate()
    log_decay = KdaCore.log_decay
    monkeypatch.setattr(KdaCore, "log_decay", lambda *arguments: 0 * log_decay(*arguments))
    with pytest.raises(AssertionError, match="replies are wrong"):
        gate()
