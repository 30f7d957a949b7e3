"""What an operator can restrict: who may call, and with which sampling settings."""

import pytest

from tests.chat.support import user, write_vocabulary
from tests.server.chatting import URL, chatting, openai, random_llm

KEY = "sk-test"
BODY = {"messages": [user()], "max_tokens": 1, "reasoning_effort": "none"}


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    with (
        random_llm(write_vocabulary(tmp_path_factory.mktemp("chat"))) as llm,
        chatting(llm.engine, api_key=KEY, fixed_sampling=True) as chat,
    ):
        yield chat


@pytest.mark.parametrize(
    "header", [None, "Bearer", "Bearer sk-tes", f"Basic {KEY}", b"Bearer \xe9"]
)
def test_every_route_but_health_needs_the_key(chat, header):
    headers = {"Authorization": header} if header else {}
    assert chat.http.get("/health", headers=headers).status_code == 200
    routes = [("GET", "/v1/models"), ("GET", "/v1/models/k3")]
    routes += [("GET", "/metrics"), ("GET", "/tokenizer_info")]
    posts = URL, "/v1/completions", "/v1/responses", "/tokenize", "/detokenize"
    for method, url in routes + [("POST", url) for url in posts]:
        response = chat.http.request(method, url, json=BODY, headers=headers)
        assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")


@pytest.mark.parametrize("url", ["/v1/messages", "/v1/messages/count_tokens"])
def test_anthropics_routes_take_the_key_in_either_header(chat, url):
    body = {"messages": [user()], "max_tokens": 1}
    for headers in ({"x-api-key": KEY}, {"Authorization": f"Bearer {KEY}"}):
        assert chat.http.post(url, json=body, headers=headers).status_code == 200
    response = chat.http.post(url, json=body, headers={"x-api-key": "wrong"})
    assert (response.status_code, response.json()["error"]["type"]) == (401, "authentication_error")


def test_browsers_are_not_let_in_by_default(chat):
    response = chat.http.get("/health", headers={"Origin": "https://app.example"})
    assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("temperature", [0, 0.6, 1])
def test_the_key_and_moonshots_sampling_settings_are_accepted(chat, temperature):
    reply = chat.streamed(**BODY, temperature=temperature, top_p=0.95, n=1, presence_penalty=0)
    assert reply.usage.completion_tokens == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", 1.1),
        ("temperature", -0.1),
        ("top_p", 1),
        ("presence_penalty", 0.5),
        ("frequency_penalty", 0.5),
        ("n", 2),
    ],
)
def test_fixed_sampling_refuses_what_moonshots_service_does(chat, name, value):
    with pytest.raises(openai.BadRequestError) as caught:
        chat.streamed(**BODY, **{name: value})
    assert caught.value.param == name
