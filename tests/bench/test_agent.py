import json
import socket

import pytest

from kimi_k3_vl.cli.main import main
from tests.chat.support import write_vocabulary
from tests.server.chatting import random_llm
from tests.server.support import serving

SIZES = "--conversations 2 --context 140 --turns 2 --input-len 49 --output-len 5 --stagger 0.05"


@pytest.mark.parametrize("tokenizer", [False, True])
def test_each_turn_sends_the_whole_history_and_the_reuse_is_reported(tmp_path, capsys, tokenizer):
    folder = write_vocabulary(tmp_path) if tokenizer else tmp_path
    engine = random_llm(folder, kv_cache_config={"enable_block_reuse": True}).engine
    requests, add = [], engine.add
    engine.add = lambda request: requests.append(request) or add(request)
    with serving(engine) as client:
        line = f"bench agent --host 127.0.0.1 --port {client.base_url.port} {SIZES}"
        assert main([*line.split(), "--json", str(tmp_path / "out.json")]) == 0
        assert main([*line.split(), "--context", "2000"]) == 2
    assert "answered 400" in capsys.readouterr().err
    assert [request.prompt_len for request in requests[:2]] == [140, 140]
    for context in (request.tokens[:140] for request in requests[:2]):
        first, second = (r for r in requests[2:] if r.tokens[:140] == context)
        assert (first.prompt_len, second.prompt_len) == (189, 243)
        assert second.tokens[:194] == first.tokens and first.params.temperature == 0
    result = json.loads((tmp_path / "out.json").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (4, 20)
    # A turn resumes from the last whole page of 64 tokens that came before it.
    assert result["reused_share"] == pytest.approx((128 + 192) / (189 + 243))
    assert result["prefill_throughput"] * result["prefill_duration"] == pytest.approx(280)
    assert result["output_throughput"] * result["duration"] == pytest.approx(20)
    assert result["max_itl_ms"] >= result["median_tpot_ms"] > 0


@pytest.mark.parametrize("benchmark", ["agent", "serve"])
def test_a_server_that_is_not_listening_is_named(capsys, benchmark):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
        assert main(f"bench {benchmark} --host 127.0.0.1 --port {port}".split()) == 2
    assert f"no reply from http://127.0.0.1:{port}" in capsys.readouterr().err
