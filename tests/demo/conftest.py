import pytest

from kimi_k3_vl import LLM
from tests.server.support import serving


@pytest.fixture(scope="module")
def port():
    """Of a server of the demo model, on one rank, whose API key is `secret`."""
    with (
        LLM("demo", dtype="float32", modeling_v2="off", max_seq_len=512) as llm,
        serving(llm.engine, "demo", api_key="secret") as http,
    ):
        yield http.base_url.port
