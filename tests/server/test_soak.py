from tests.chat.support import write_vocabulary
from tests.server.chatting import random_llm
from tests.server.soak import soak


def test_mixed_requests_on_a_small_cache_get_their_own_answers_and_leave_nothing_held(tmp_path):
    random_llm(write_vocabulary(tmp_path)).shutdown()  # writes the configs
    (report,), sorts = soak(tmp_path, requests=80, cases=8, load_format="dummy")
    assert sorted(sorts) == ["bad", "leave", "stream", "whole"]
    assert report["kimi_k3_preemptions_total"] and report["kimi_k3_cached_tokens_total"]
    assert "kimi_k3_requests_finished_total error" not in report
