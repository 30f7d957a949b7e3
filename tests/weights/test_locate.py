"""Models by their ids. The Hub is never asked: the tests write its cache themselves."""

import fnmatch
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest

from kimi_k3_vl import LLM, ConfigError, SamplingParams
from kimi_k3_vl.cli.main import main
from kimi_k3_vl.weights.locate import locate, model_name

REPOS = {"moonshotai/Kimi-K3": "demo", "some-one/k3.dspark": "demo-dspark"}
MODEL, DRAFTER = REPOS
REVISION = "0123456789abcdef0123456789abcdef01234567"
SPECULATION = {"decoding_type": "DSpark", "speculative_model": DRAFTER}


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Puts a repository's files into an empty cache, as `snapshot_download` lays them out."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))

    def store(repo, allow_patterns=("*",)):
        root = tmp_path / f"models--{repo.replace('/', '--')}"
        snapshot = root / "snapshots" / REVISION
        for folder in (snapshot, root / "blobs", root / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        (root / "refs" / "main").write_text(REVISION)
        for path in locate(REPOS[repo]).iterdir():
            wanted = any(fnmatch.fnmatch(path.name, pattern) for pattern in allow_patterns)
            if wanted and not (snapshot / path.name).exists():
                (snapshot / path.name).symlink_to(shutil.copy(path, root / "blobs"))
        return snapshot

    return store


@pytest.fixture
def downloads(store, monkeypatch):
    calls = []

    def download(repo, allow_patterns):
        calls.append(repo)
        time.sleep(0.05)  # so that other threads ask meanwhile
        return str(store(repo, allow_patterns))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return calls


def test_a_cached_model_and_drafter_are_served_offline_by_their_ids(store):
    store(MODEL), store(DRAFTER)
    params = SamplingParams(max_tokens=4)
    with LLM("demo", dtype="float32") as llm:
        expected = llm.generate("Hello", params).outputs[0].token_ids
    with LLM(MODEL, dtype="float32", speculative_config=SPECULATION) as llm:
        assert llm.generate("Hello", params).outputs[0].token_ids == expected
        assert model_name(llm.engine.directory) == MODEL


def test_a_snapshot_is_named_by_its_id_and_any_other_folder_by_itself(store, tmp_path):
    (tmp_path / "link").symlink_to(store(DRAFTER))
    assert model_name(locate(f"{tmp_path}/link/")) == DRAFTER
    assert model_name(tmp_path / "snapshots" / "k3") == "k3"


def test_explain_fetches_configs_only_and_an_engine_then_fetches_the_rest(downloads, tmp_path):
    flags = ["--sm", "cpu", "--set", f"speculative_config={json.dumps(SPECULATION)}"]
    assert main(["explain", "--model", MODEL, "--tp", "16", "--ep", "4", *flags]) == 0
    fetched = {path.name for path in tmp_path.glob("*/blobs/*")}
    assert fetched == {"config.json", "preprocessor_config.json"}
    with LLM(MODEL, dtype="float32") as llm:
        assert llm.tokenizer
    assert downloads == [MODEL, DRAFTER, MODEL]


def test_ranks_that_ask_at_once_download_once(downloads):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(locate, [DRAFTER] * 4))) == 1
    assert downloads == [DRAFTER]


@pytest.mark.parametrize("patterns", [(), ("*.json",)], ids=["absent", "no weights"])
def test_a_model_that_is_not_wholly_cached_is_refused_offline(store, patterns):
    store(MODEL, patterns)
    with pytest.raises(ConfigError, match=f"{MODEL} is not a folder, and the Hugging Face Hub"):
        LLM(MODEL)


def test_a_folder_that_looks_like_an_id_is_the_folder(downloads, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / MODEL).mkdir(parents=True)
    assert (locate(MODEL).resolve(), downloads) == (tmp_path / MODEL, [])
