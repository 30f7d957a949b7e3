from kimi_k3_vl.chat.images import sources
from tests.chat.support import write_vocabulary
from tests.server import soak
from tests.server.chatting import random_llm


def test_mixed_requests_on_a_small_cache_get_their_own_answers_and_leave_nothing_held(
    tmp_path, monkeypatch
):
    """They run in two stages, and each answer is that of one stage."""
    monkeypatch.setattr(sources, "_FETCH_SECONDS", 2)
    monkeypatch.setitem(soak.SETTINGS, "upload_timeout", 4)
    random_llm(write_vocabulary(tmp_path)).shutdown()  # This writes the configs.
    options = {"load_format": "dummy", "pipeline_parallel_size": 2}
    (report,), sorts, _ = soak.soak(tmp_path, requests=80, cases=8, largest=1 << 20, **options)
    hostile = {"costly", "half-sent", "photo", "slow host"}
    assert sorts.keys() == {"bad", "leave", "stream", "whole", *hostile}
    assert report["kimi_k3_preemptions_total"] and report["kimi_k3_cached_tokens_total"]
    assert "kimi_k3_requests_finished_total error" not in report
