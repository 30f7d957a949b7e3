import json

import pytest
from PIL import Image

from kimi_k3_vl import SamplingParams
from kimi_k3_vl.cli.main import main
from kimi_k3_vl.errors import RequestError
from tests import oracle
from tests.chat.support import IMAGE, json_schema, user, write_vocabulary
from tests.runner import support

FILE = oracle.HERE / "tiny" / "image0.png"


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    return write_vocabulary(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def llm(vocabulary):
    with support.fp32_llm(tokenizer=vocabulary, max_seq_len=512) as llm:
        yield llm


def looking_at(image):
    return [user([{"type": "image", "image": image}, {"type": "text", "text": "What?"}])]


def generate(*arguments):
    options = ["--set", "dtype=float32", "--max_seq_len", "512", "--max_tokens", "4"]
    return main(["generate", str(oracle.checkpoint("tiny")), *options, *map(str, arguments)])


def test_chat_takes_the_fields_of_a_request_and_runs_to_the_end_by_default(llm):
    form = json_schema({"const": [1]})
    (output,) = llm.chat([user()], response_format=form, reasoning_effort="none").outputs
    assert (json.loads(output.text), output.finish_reason) == ([1], "stop")
    assert output.message == {"role": "assistant", "content": output.text}


def test_the_llguidance_that_tensorrt_llm_pins_is_named_as_too_old(llm, monkeypatch):
    monkeypatch.setattr("kimi_k3_vl.chat.grammar.constraint.version", lambda name: "0.7.29")
    with pytest.raises(RequestError, match=r"needs llguidance 1\.9 or later.* has 0\.7\.29"):
        llm.chat([user()], response_format={"type": "json_object"})


def test_chat_gives_what_generate_does_for_its_prompt_and_image(llm):
    params = support.greedy(3)
    results = llm.chat([looking_at(FILE), looking_at(Image.open(FILE))], params)
    ids = results[0].prompt_token_ids
    folded = [token for n, token in enumerate(ids) if not ids[n - 1] == token == IMAGE]
    want = llm.generate({"prompt_token_ids": folded, "multi_modal_data": {"image": FILE}}, params)
    for result in results:
        logits = result.outputs[0].generation_logits
        oracle.assert_rows_within(logits, want.outputs[0].generation_logits, oracle.FP32_LIMIT)


def test_chat_refuses_a_field_that_it_would_not_use(llm):
    with pytest.raises(RequestError, match="temperature is not a field of a conversation"):
        llm.chat([user()], temperature=0)


def test_chat_needs_a_tokenizer():
    with support.fp32_llm() as llm, pytest.raises(RequestError, match="tokenizer"):
        llm.chat([user()])


def test_the_command_sends_an_image_and_text_as_a_chat(llm, vocabulary, capsys):
    assert generate("--tokenizer", vocabulary, "--prompt", "What?", "--image", FILE, "--json") == 0
    (want,) = llm.chat(looking_at(FILE), SamplingParams(max_tokens=4)).outputs
    printed = json.loads(capsys.readouterr().out)
    assert (printed["token_ids"], printed["message"]) == (want.token_ids, want.message)


def test_the_command_puts_images_at_the_placeholders_among_ids(capsys):
    ids = support.prompt_ids("tiny", "image")
    assert generate("--ids", ids, "--image", FILE, "--image", FILE.with_name("image1.png")) == 0
    want = oracle.expected("tiny")["image.greedy_ids"][:4].tolist()
    assert capsys.readouterr().out.strip() == ",".join(map(str, want))


@pytest.mark.parametrize(("name", "cause"), [("absent.png", "not a file"), ("config.json", "PNG")])
def test_the_command_names_an_image_that_it_cannot_use(capsys, name, cause):
    assert generate("--prompt", "What?", "--image", FILE.with_name(name)) == 2
    error = capsys.readouterr().err
    assert name in error and cause in error
