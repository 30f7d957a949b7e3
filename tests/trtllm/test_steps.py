"""Loaded targets, stepped by the stand-in, against the oracle."""

import gc
import weakref

import pytest
import torch
from tensorrt_llm import _models, _settings

from kimi_k3_vl import routing
from kimi_k3_vl.errors import ConfigError, RequestError
from kimi_k3_vl.ops.moe.situ import situ
from kimi_k3_vl.trtllm import OWN_MODE_VARIABLE
from kimi_k3_vl.weights.safetensors import CheckpointError
from tests import oracle
from tests.ops.core.first_start import assert_checked_at_start
from tests.runner.cache_formats import FP8_LIMIT, logits_with_rounded_latents
from tests.trtllm.engine import Engine, read_config, text_only

A, B = routing.TARGETS[:2]
WANT = oracle.expected("tiny")
SHORT = WANT["short.input_ids"].tolist()
IMAGE = {"image": {"pixel_values": torch.zeros(1)}}


@pytest.fixture(scope="module", autouse=True)
def require():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(OWN_MODE_VARIABLE, "require")
        yield


@pytest.fixture(scope="module")
def loaded():
    return Engine(A).load()


@pytest.fixture
def engine(loaded):
    loaded.replace_managers()
    return loaded


def serve_three_requests(engine):
    """(got, want) for the rows of prefill, and for those of decode.

    Between replays of one graph, requests join and leave, change places, and cross into a page.
    """
    want = oracle.expected(engine.case)
    short, long = (want[f"{name}.input_ids"].tolist() for name in ("short", "long"))
    ids = {name: want[f"{name}.greedy_ids"].tolist() for name in ("short", "long")}
    at = dict(zip(want["long.positions"].tolist(), want["long.logits"], strict=True))
    engine.capture(4)
    first = engine.step({"long": long[:70], "short": short, "edge": long[:127]}, padded_tokens=3)
    second = engine.step({"long": long[70:]}, {"short": ids["short"][0]})
    third = engine.step({}, {"edge": long[127], "long": ids["long"][0]})
    fourth = engine.step({}, {"short": ids["short"][1], "edge": long[128], "long": ids["long"][1]})
    fifth = engine.step({}, {"long": ids["long"][2]})
    sixth = engine.step({}, {"long": ids["long"][3], "short": ids["short"][2]})
    greedy = {name: want[f"{name}.greedy_logits"] for name in ids}
    prefill = [(first["short"], greedy["short"][0]), (second["long"], greedy["long"][0])]
    decode = [(third["edge"], at[127]), (fourth["edge"], at[128])]
    for name, steps in ("short", (second, fourth, sixth)), ("long", (third, fourth, fifth, sixth)):
        decode += zip((step[name] for step in steps), greedy[name][1:], strict=False)
    return ([*map(torch.stack, zip(*pairs, strict=True))] for pairs in (prefill, decode))


def test_the_first_target_matches_the_oracle_on_v2_pools_and_peer_memory(engine):
    assert engine.args.kv_cache_config.use_kv_cache_manager_v2
    assert {(m.target.name, m.target.comm.peer_memory) for m in engine.models} == {(A, True)}
    for got, want in serve_three_requests(engine):
        oracle.assert_rows_within(got, want, oracle.FP32_LIMIT)


def test_the_hosts_fp8_pool_holds_the_rounded_latents():
    engine = Engine("tp8_moetp8ep1", kv_cache_config={"dtype": "fp8"}).load()
    first = engine.step({"short": SHORT[:-1]})["short"]
    second = engine.step({}, {"short": SHORT[-1]})["short"]
    want = logits_with_rounded_latents("tiny", "short")[10:12]
    oracle.assert_rows_within(torch.stack([first, second]), want, FP8_LIMIT)


def test_the_second_matches_it_on_v1_pools_the_hosts_collectives_and_a_flattened_config():
    engine = Engine(
        B,
        config=text_only(read_config("tiny")),
        kv_cache_config={"use_kv_cache_manager_v2": False},
    )
    engine.load(engine.open_weights(lazy=False), peers=False)
    assert {(m.target.name, m.target.comm.peer_memory) for m in engine.models} == {(B, False)}
    for got, want in serve_three_requests(engine):
        oracle.assert_rows_within(got, want, oracle.FP32_LIMIT)


@pytest.mark.gpu
@pytest.mark.parametrize(("target", "v2", "peers"), [(A, False, True), (B, True, False)])
def test_graphs_that_the_host_captures_follow_its_buffers_when_replayed(target, v2, peers):
    cache = {"use_kv_cache_manager_v2": v2}
    engine = Engine(target, "heads128", "cuda:0", torch.bfloat16, kv_cache_config=cache)
    engine.load(peers=peers)
    assert {model.target.name for model in engine.models} == {target}
    prefill, decode = serve_three_requests(engine)
    oracle.assert_rows_within(*prefill, worst=0.03)
    oracle.assert_rows_within(*decode, worst=0.30, median=0.02)


@pytest.mark.gpu
def test_a_kernel_that_has_not_run_on_this_gpu_is_checked_while_loading(monkeypatch, tmp_path):
    def start():
        Engine("tp8_moetp8ep1", "heads128", "cuda:0", torch.bfloat16).load()

    assert_checked_at_start(situ, start, monkeypatch, tmp_path)


def test_the_ranks_together_read_each_experts_bytes_once_and_keep_one_head(loaded):
    read = loaded.bytes_read
    stored = {
        n: x.nbytes for n, x in Engine(A).open_weights(lazy=False).items() if ".experts." in n
    }
    assert stored
    assert {name: read[name] for name in stored} == stored
    assert all(m.lm_head.weight.data_ptr() == m.target.head.data_ptr() for m in loaded.models)


def test_a_replaced_cache_manager_is_freed_and_its_successor_is_used(engine):
    engine.step({"warm-up": SHORT[:2]})
    old = weakref.ref(engine.managers[0]), weakref.ref(engine.managers[0]._pages)
    engine.replace_managers()
    gc.collect()
    assert [reference() for reference in old] == [None, None]
    logits = engine.step({"short": SHORT})["short"]
    oracle.assert_rows_within(logits, WANT["short.logits"][-1], oracle.FP32_LIMIT)
    assert engine.managers[0]._pages[1:].isfinite().any()


def test_an_image_prompt_matches_the_oracle_when_a_chunk_ends_inside_an_image(engine):
    ids, embeddings = WANT["image.expanded_ids"].tolist(), WANT["image.embeds"]
    placeholder = read_config("tiny")["media_placeholder_token_id"]
    start = ids.index(placeholder)
    for low, high in (0, start), (start, start + 2), (start + 2, len(ids)):
        rows = slice(ids[:low].count(placeholder), ids[:high].count(placeholder))
        images = [_models.MultimodalParams(embeddings, rows)]
        logits = engine.step({"image": ids[low:high]}, multimodal_params=images)["image"]
        oracle.assert_rows_within(logits, WANT["image.logits"][high - 1], oracle.FP32_LIMIT)


def test_embeddings_without_image_tokens_are_refused(engine):
    images = [_models.MultimodalParams(WANT["image.embeds"], slice(0, 2))]
    with pytest.raises(RequestError, match="0 image tokens, but 2 image embeddings"):
        engine.step({"short": SHORT}, multimodal_params=images)


def test_logits_for_every_token_of_a_prompt_match_the_oracle_beside_a_decode(engine):
    engine.step({"first": SHORT})
    token = WANT["short.greedy_ids"][0].item()
    logits = engine.step({"short": SHORT}, {"first": token}, return_context_logits=True)
    oracle.assert_rows_within(logits["short"], WANT["short.logits"], oracle.FP32_LIMIT)
    oracle.assert_rows_within(logits["first"], WANT["short.greedy_logits"][1:2], oracle.FP32_LIMIT)
    long = engine.step({"long": WANT["long.input_ids"].tolist()}, return_context_logits=True)
    rows = long["long"][WANT["long.positions"]]
    oracle.assert_rows_within(rows, WANT["long.logits"], oracle.FP32_LIMIT)


def test_a_prompt_that_resumes_from_another_requests_snapshot_matches_the_oracle(engine):
    long = WANT["long.input_ids"].tolist()
    engine.step({"first": long[:64]})
    engine.reuse("second", "first")
    logits = engine.step({"second": long[64:]}, {"first": 7})["second"]
    oracle.assert_rows_within(logits, WANT["long.greedy_logits"][0], oracle.FP32_LIMIT)


def test_a_host_that_wants_snapshots_from_inside_a_step_is_refused(engine, monkeypatch):
    monkeypatch.setattr(type(engine.managers[0]), "inforward_snapshot_rows", 4, raising=False)
    with pytest.raises(ConfigError, match="enable_block_reuse to false"):
        engine.step({"short": SHORT})


def test_an_image_token_without_an_image_is_refused_at_admission(engine):
    ids = WANT["image.expanded_ids"].tolist()
    engine.admit(SHORT)
    engine.admit(ids, IMAGE)
    with pytest.raises(RequestError, match="but no image"):
        engine.admit(ids)


def test_without_its_encoder_the_model_refuses_images_at_admission():
    engine = Engine(A, disable_mm_encoder=True).load()
    engine.admit(SHORT, {"mrope_config": {}})
    with pytest.raises(RequestError, match="vision tower"):
        engine.admit(SHORT, IMAGE)


def test_pages_of_another_size_than_was_routed_are_refused_at_the_first_step(engine):
    engine.replace_managers(tokens_per_block=32)
    with pytest.raises(ConfigError, match=r"layer 3's MLA page as dense torch.float32 \[1, 32, 1"):
        engine.step({"short": SHORT})


def test_a_state_that_is_not_dense_is_refused_at_the_first_step(engine):
    engine.managers[0]._state = engine.managers[0]._state.mT
    with pytest.raises(ConfigError, match="layer 0's KDA state as strided"):
        engine.step({"short": SHORT})


def test_mla_layers_in_two_pools_are_refused_at_the_first_step(engine):
    engine.managers[0].kv_cache_pool_mapping[-1, 0] = 0
    with pytest.raises(ConfigError, match="MLA layers in 2 pools"):
        engine.step({"short": SHORT})


def test_weights_are_loaded_exactly_once(loaded):
    with pytest.raises(RuntimeError, match="without handing the model any weights"):
        Engine(A).models[0].post_load_weights()
    with pytest.raises(RuntimeError, match="cannot be replaced"):
        loaded.models[0].initialize_dummy_state(low=0, high=1, seed=0)


def test_a_tensor_of_the_wrong_dtype_is_named():
    engine, name = Engine(A), "language_model.model.norm.weight"
    tensors = engine.open_weights()
    with pytest.raises(CheckpointError, match=rf"{name} is torch.float16 \[128\]"):
        engine.load(tensors | {name: tensors[name][:].half()})


def test_dummy_weights_run_without_a_checkpoint_and_nccl_turns_peer_memory_off():
    config = read_config("tiny")
    config["text_config"]["num_hidden_layers"] = 4
    dummy = _settings.LoadFormat.DUMMY
    engine = Engine(A, config=config, load_format=dummy, allreduce_strategy="NCCL").load()
    assert not engine.models[0].target.comm.peer_memory
    assert engine.step({"short": SHORT[:2]})["short"].std() > 1
    with pytest.raises(RequestError, match="vision tower"):
        engine.admit(SHORT, IMAGE)
