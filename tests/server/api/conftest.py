import pytest

from tests.chat.support import write_vocabulary
from tests.server.chatting import chatting, random_llm


@pytest.fixture(scope="package")
def reusing(tmp_path_factory):
    """A chat server with prefix reuse, whose model can be guided towards a script."""
    folder = write_vocabulary(tmp_path_factory.mktemp("reusing"))
    cache = {"enable_block_reuse": True}
    with random_llm(folder, kv_cache_config=cache) as llm, chatting(llm.engine) as chat:
        yield chat
