import pytest
import torch

from kimi_k3_vl import LLM, SamplingParams
from kimi_k3_vl.chat.conversation import Located
from kimi_k3_vl.errors import GenerationError, RequestError
from kimi_k3_vl.layers.vision import VisionEncoder
from tests import oracle
from tests.chat.support import IMAGE, png_declaring
from tests.runner import support


def image_prompt(case):
    files = sorted((oracle.HERE / case).glob("image*.png"))
    ids = support.prompt_ids(case, "image")
    return {"prompt_token_ids": ids, "multi_modal_data": {"image": files}}


def forced_logits(engine, case, count, preempt_after=None):
    """The logits before each of the oracle's tokens, which the request is made to choose."""
    rows, multimodal, prompt = [], engine.images.multimodal(), image_prompt(case)
    for file in prompt["multi_modal_data"]["image"]:
        multimodal.add(Located(file))
    (request,) = engine.prepare(prompt["prompt_token_ids"], support.greedy(count), multimodal)
    request.constraint = support.Script(oracle.expected(case)["image.greedy_ids"].tolist())
    engine.add(request)
    while not engine.scheduler.idle:
        for _, token in engine.step():
            rows.append(token.logits)
            if len(rows) == preempt_after:
                engine.scheduler.remove(request)
                engine.scheduler.add(request)
    assert not request.images
    return torch.stack(rows)


@pytest.fixture
def encodings(monkeypatch):
    """Grows by the output of each image that is encoded."""
    seen, encode = [], VisionEncoder.__call__

    def record(encoder, patches):
        seen.append(encode(encoder, patches))
        return seen[-1]

    monkeypatch.setattr(VisionEncoder, "__call__", record)
    return seen


@pytest.fixture(scope="module")
def llm():
    with support.fp32_llm(max_num_tokens=5) as llm:
        yield llm


@pytest.mark.parametrize("case", ["tiny", "heads128"])
@pytest.mark.parametrize("target", support.TARGETS)
def test_a_target_matches_the_oracle_when_a_chunk_ends_inside_an_image(case, target, encodings):
    expanded = oracle.expected(case)["image.expanded_ids"].tolist()
    placeholder = max(expanded, key=expanded.count)
    chunk = expanded.index(placeholder) + 2
    assert expanded[chunk] == placeholder
    prompt = image_prompt(case)
    with support.fp32_llm(case, max_num_tokens=chunk, **support.target_options(target)) as llm:
        result = llm.generate(prompt, support.greedy(2))
    assert result.prompt_token_ids == expanded
    assert len(encodings) == len(prompt["multi_modal_data"]["image"])
    support.assert_continues_as_the_oracle(result.outputs[0], case, "image")


def test_images_land_on_their_own_rows_among_other_requests():
    prompts = [support.prompt_ids("tiny", "short"), image_prompt("tiny"), image_prompt("tiny")]
    with support.fp32_llm() as llm:
        results = llm.generate(prompts, support.greedy(16))
    for result, name in zip(results, ("short", "image", "image"), strict=True):
        support.assert_continues_as_the_oracle(result.outputs[0], "tiny", name)


def test_the_choices_of_a_prompt_share_one_encoding_of_each_image(llm, encodings):
    params = SamplingParams(max_tokens=2, n=3, return_generation_logits=True)
    for output in llm.generate(image_prompt("tiny"), params).outputs:
        support.assert_continues_as_the_oracle(output, "tiny", "image")
    assert len(encodings) == 2


def test_a_preempted_request_resumes_with_its_images(llm, encodings):
    logits = forced_logits(llm.engine, "tiny", 4, preempt_after=2)
    want = oracle.expected("tiny")["image.greedy_logits"][:4]
    oracle.assert_rows_within(logits, want, oracle.FP32_LIMIT)
    assert len(encodings) == 2


def test_an_image_that_runs_out_of_memory_fails_its_request_alone(llm, monkeypatch):
    def exhaust(encoder, patches):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(VisionEncoder, "__call__", exhaust)
    with pytest.raises(GenerationError, match="memory"):
        llm.generate(image_prompt("tiny"), support.greedy(1))
    result = llm.generate(support.prompt_ids("tiny", "short"), support.greedy(2))
    support.assert_continues_as_the_oracle(result.outputs[0], "tiny", "short")


@pytest.mark.parametrize(
    ("ids", "data", "message"),
    [
        ([1, IMAGE, IMAGE], {"image": png_declaring(1, 1)}, "each of its 1 images, but has 2"),
        ([IMAGE] * 30, {"image": [png_declaring(84, 84)[:45]] * 30}, "has 270 tokens"),
        ([IMAGE], {"image": [7]}, r"multi_modal_data.image\[0\]: it must be a URL"),
        ([IMAGE], {"video": []}, "multi_modal_data: its only key is image"),
    ],
)
def test_images_that_do_not_fit_their_prompt_are_refused_before_decoding(llm, ids, data, message):
    with pytest.raises(RequestError, match=message):
        llm.generate({"prompt_token_ids": ids, "multi_modal_data": data})


def test_a_checkpoint_without_preprocessing_settings_serves_text_and_refuses_images(tmp_path):
    (tmp_path / "config.json").write_bytes((oracle.HERE / "tiny" / "config.json").read_bytes())
    with LLM(tmp_path, load_format="dummy", dtype="float32", **support.SMALL_CACHE) as llm:
        assert len(llm.generate([1, 2], support.greedy(2)).outputs[0].token_ids) == 2
        with pytest.raises(RequestError, match="takes no images"):
            llm.generate(image_prompt("tiny"))


@pytest.mark.gpu
@pytest.mark.parametrize("target", support.TARGETS)
def test_a_target_on_a_gpu_is_within_the_oracles_limits_on_an_image(target, encodings):
    want = oracle.expected("heads128")
    expanded = want["image.expanded_ids"].tolist()
    assert expanded[8] == expanded[9] == 1013  # so the first chunk ends inside the image
    options = {"max_num_tokens": 9, "cuda_graph_config": None, **support.SMALL_CACHE}
    with LLM(oracle.checkpoint("heads128"), **options, **support.target_options(target)) as llm:
        assert (llm.engine.worker.name, llm.engine.worker.ranks.device.type) == (target, "cuda")
        logits = forced_logits(llm.engine, "heads128", 16)
    (embeddings,) = encodings
    for name, got, key in (
        ("embeddings", embeddings, "embeds"),
        ("logits", logits, "greedy_logits"),
    ):
        errors = oracle.row_errors(got, want[f"image.{key}"])
        print(f"{target} {name}: median row {errors.median():.4f}, worst row {errors.max():.4f}")
    oracle.assert_rows_within(embeddings, want["image.embeds"], 0.02)
    oracle.assert_rows_within(logits, want["image.greedy_logits"], 0.30, median=0.02)
