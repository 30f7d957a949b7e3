"""A DFlash or DSpark drafter's `config.json`, flat or in the speculators format. No torch."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool, model_validator

from kimi_k3_vl.config.model import ModelConfig, read_json
from kimi_k3_vl.config.schema import Count, Natural, Positive, Schema, only, refusal
from kimi_k3_vl.errors import ConfigError

STREAM_VARIABLE = "KIMI_K3_AUX_ATTN_RES_STREAM"
MOST_DRAFTS = 15  # A target verifies at most 16 rows of a request.
LONGEST_BLOCK = 64  # A padding request has only one page.
USUAL_DRAFTS = 7  # With the bonus token, these fill the 8 rows of the narrowest kernels.

_FLAT = {"DFlashDraftModel": "DFlash", "DSparkDraftModel": "DSpark", "Qwen3DSparkModel": "DSpark"}
_SPECULATORS = {"dflash": "DFlash", "dspark": "DSpark"}


class _Keys(Schema):
    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, raw: Any) -> Any:
        """Trainers write null for a key that they do not use."""
        return _without_nulls(raw) if isinstance(raw, dict) else raw


class _Rope(_Keys):
    rope_type: Literal["default", "yarn"] | None = None
    type: Literal["default", "yarn"] = "default"  # This is the older name of `rope_type`.
    rope_theta: Positive | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Count | None = None
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    attention_factor: Positive | None = None
    partial_rotary_factor: Annotated[float, only(1)] = 1
    mscale: None = None
    mscale_all_dim: None = None
    truncate: Literal[True] = True


class _Body(_Keys):
    """The keys of the drafter's Qwen3 layers."""

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count
    head_dim: Annotated[Count, Field(multiple_of=2)]  # RoPE turns pairs of channels.
    rms_norm_eps: Positive = 1e-6
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] = ()
    sliding_window: Annotated[int, Field(strict=True)] = 0
    rope_parameters: _Rope | None = None
    rope_scaling: _Rope | None = None  # Older configs have this key and `rope_theta`.
    rope_theta: Positive = 10_000
    model_type: Literal["qwen3"] = "qwen3"
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False


class _Head(_Keys):
    """The keys that say how the drafter reads the target and proposes tokens."""

    block_size: Count
    mask_token_id: Natural
    draft_vocab_size: Count | None = None
    target_layer_ids: list[Natural] | None = None
    aux_hidden_state_layer_ids: list[Count] | None = None
    aux_hidden_stream: Literal["prefix", "attn_res"] | None = None
    markov_rank: Natural = 0
    enable_confidence_head: StrictBool = False
    confidence_head_with_markov: StrictBool = False
    sample_from_anchor: StrictBool | None = None
    shift_label: StrictBool | None = None
    is_causal: StrictBool | None = None
    causal: StrictBool | None = None
    sliding_window_non_causal: StrictBool = False
    speculators_config: dict[str, Any] = Field(default_factory=dict)
    markov_head_type: Literal["vanilla"] = "vanilla"
    attention_mode: Literal["gqa"] = "gqa"
    fc_norm: Literal[False] = False


@dataclass(frozen=True)
class AttentionWindow:
    """Which keys a layer's queries see."""

    causal: bool
    window: int | None  # A key is nearer to its query than this.


@dataclass(frozen=True)
class DrafterConfig:
    directory: Path
    kind: str  # "DFlash" or "DSpark"
    drafts: int
    block: int  # This many rows are run, which may be fewer than were trained.
    trained_block: int
    first_slot: int  # This row gives the first draft.
    mask_token: int
    taps: tuple[int, ...]  # each is taken once that layer of the target has finished
    mixture: bool  # or else the taps are prefix sums
    mixture_source: str  # This names the setting that chose `mixture`.
    vocab_size: int
    hidden_size: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    windows: tuple[AttentionWindow, ...]  # There is one for each layer.
    frequencies: tuple[float, ...]  # RoPE has one for each pair of channels.
    amplitude: float
    markov_rank: int  # It is 0 without a Markov head.
    confidence_width: int  # It is 0 without a confidence head. That head is never run.

    @property
    def lookahead(self) -> int:
        """The positions, from the bonus token's on, that a cycle writes to the caches."""
        return max(self.drafts + 1, self.block)

    def __str__(self) -> str:
        return (
            f"{self.kind} with {self.drafts} drafts, reading the "
            f"{'mixture' if self.mixture else 'prefix'} ({self.mixture_source}) after layers "
            f"{', '.join(map(str, self.taps))}"
        )

    def local_heads(self, ranks: int) -> tuple[int, int]:
        """A rank's query and KV heads. Ranks hold copies if there are too few KV heads."""
        return self.heads // ranks, max(1, self.kv_heads // ranks)

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """The name and shape of all that the checkpoint must hold, in bf16."""
        hidden, dim = self.hidden_size, self.head_dim
        shapes = {"fc": (hidden, len(self.taps) * hidden), "hidden_norm": (hidden,)}
        layer = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (self.heads * dim, hidden),
            "self_attn.k_proj": (self.kv_heads * dim, hidden),
            "self_attn.v_proj": (self.kv_heads * dim, hidden),
            "self_attn.q_norm": (dim,),
            "self_attn.k_norm": (dim,),
            "self_attn.o_proj": (hidden, self.heads * dim),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (self.mlp_width, hidden),
            "mlp.up_proj": (self.mlp_width, hidden),
            "mlp.down_proj": (hidden, self.mlp_width),
        }
        for index in range(len(self.windows)):
            shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
        shapes["norm"] = (hidden,)
        for name in ("w1", "w2") if self.markov_rank else ():
            shapes[f"markov_head.markov_{name}"] = self.vocab_size, self.markov_rank
        if self.confidence_width:
            shapes["confidence_head.proj"] = 1, self.confidence_width
            yield "confidence_head.proj.bias", (1,)
        yield from ((f"{name}.weight", shape) for name, shape in shapes.items())

    def check_fits(self, target: ModelConfig) -> None:
        for key in ("hidden_size", "vocab_size"):
            if (ours := getattr(self, key)) != (theirs := getattr(target, key)):
                raise ConfigError(
                    f"the drafter in {self.directory} has a {key} of {ours}, but the model's is "
                    f"{theirs}: it was trained for another model"
                )
        if self.taps[-1] >= target.num_layers:
            raise ConfigError(
                f"the drafter in {self.directory} taps layer {self.taps[-1]}, but the model's "
                f"last is {target.num_layers - 1}"
            )

    @classmethod
    def load(cls, directory: str | Path, drafts: int | None = None) -> "DrafterConfig":
        """`drafts` defaults to 7, or to fewer if the drafter was trained for fewer."""
        path = Path(directory, "config.json")
        raw = read_json(path)
        if (mask := path.with_name("mask_embedding.pt")).exists():
            raise ConfigError(f"{mask}: a separate mask embedding is not implemented")
        try:
            return cls.from_dict(raw, path.parent, drafts)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None

    @classmethod
    def from_dict(
        cls, raw: dict[str, Any], directory: Path, drafts: int | None = None
    ) -> "DrafterConfig":
        # Trainers differ in which keys they put inside `dflash_config`.
        inner = raw.get("dflash_config")
        merged = raw | (_without_nulls(inner) if isinstance(inner, dict) else {})
        kind, speculators = _kind(merged), "speculators_model_type" in raw
        section = "transformer_layer_config" if speculators else ""
        head, body = _Head.parse(merged), _Body.parse(raw, section)
        prefix, vocab, heads = section and f"{section}.", body.vocab_size, body.num_attention_heads
        if head.draft_vocab_size not in (None, vocab):
            rule = "a reduced vocabulary (d2t, t2d) is not implemented"
            raise refusal("draft_vocab_size", head.draft_vocab_size, rule)
        if (mask := head.mask_token_id) >= vocab:
            raise refusal("mask_token_id", mask, f"it must be below vocab_size, {vocab}")
        if heads % (kv_heads := body.num_key_value_heads):
            rule = f"it must divide the {heads} heads"
            raise refusal(f"{prefix}num_key_value_heads", kv_heads, rule)

        first_slot, trained = int(not _bonus_row_drafts(head, kind)), head.block_size
        most = min(trained - first_slot, MOST_DRAFTS)
        if not 1 <= (drafts := drafts or min(most, USUAL_DRAFTS)) <= most:
            raise refusal("block_size", trained, f"set max_draft_len ({drafts}) to at most {most}")
        windows = _windows(body, head, prefix)
        # A shorter block gives the first rows of the trained one only if no row sees a later one.
        block = drafts + first_slot if all(window.causal for window in windows) else trained
        if block > LONGEST_BLOCK:
            raise refusal("block_size", trained, f"at most {LONGEST_BLOCK} is implemented")
        confidence = body.hidden_size + head.markov_rank * head.confidence_head_with_markov
        return cls(
            directory, kind, drafts, block, trained, first_slot, mask, _taps(head, speculators),
            *_stream(head, speculators), vocab, body.hidden_size, body.intermediate_size, heads,
            kv_heads, body.head_dim, body.rms_norm_eps, windows, *_rope(body, prefix),
            head.markov_rank, confidence * head.enable_confidence_head,
        )  # fmt: skip


def _without_nulls(raw: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in raw.items() if value is not None}


def _first(*flags: bool | None) -> bool:
    return next(flag for flag in flags if flag is not None)


def _kind(raw: dict[str, Any]) -> str:
    """Comes before the other keys are read, since another kind of drafter has other keys."""
    if "speculators_model_type" in raw:
        if str(name := raw["speculators_model_type"]) not in _SPECULATORS:
            raise refusal("speculators_model_type", name, "it must be dflash or dspark")
        return _SPECULATORS[name]
    if raw.get("model_type") == "k3_dspark":
        raise refusal("model_type", "k3_dspark", "a drafter with MLA is not implemented")
    names = raw.get("architectures")
    if not isinstance(names, list) or not names or str(names[0]) not in _FLAT:
        raise refusal("architectures", names, f"only {', '.join(_FLAT)} are implemented")
    if (projector := raw.get("projector_type")) not in (None, "dspark"):
        raise refusal("projector_type", projector, 'only "dspark" is implemented')
    return "DSpark" if projector or raw.get("markov_rank") else _FLAT[names[0]]


def _bonus_row_drafts(head: _Head, kind: str) -> bool:
    """Whether each row predicts the next token, so that the bonus token's row gives a draft too."""
    usual = kind == "DSpark"
    # Engines disagree on the speculators format's default, but its count of drafts tells.
    match head.speculators_config.get("proposal_methods"):
        case [{"speculative_tokens": int(count)}, *_]:
            usual = count >= head.block_size
    return _first(head.sample_from_anchor, head.shift_label, usual)


def _taps(head: _Head, speculators: bool) -> tuple[int, ...]:
    """The speculators format names the layer after each tap."""
    key, first = ("aux_hidden_state_layer_ids", 1) if speculators else ("target_layer_ids", 0)
    if not (ids := getattr(head, key)) or ids != sorted(set(ids)):
        raise refusal(key, ids, "it must be a list of increasing layers")
    return tuple(layer - first for layer in ids)


def _stream(head: _Head, speculators: bool) -> tuple[bool, str]:
    if value := os.environ.get(STREAM_VARIABLE, "").strip():
        if value not in ("0", "1"):
            raise ConfigError(f"{STREAM_VARIABLE} is {value!r}; it must be 0 or 1")
        return value == "1", f"set by {STREAM_VARIABLE}"
    if head.aux_hidden_stream is None:
        return not speculators, "the default of its format"
    return head.aux_hidden_stream == "attn_res", "set by aux_hidden_stream"


def _windows(body: _Body, head: _Head, prefix: str) -> tuple[AttentionWindow, ...]:
    count = body.num_hidden_layers
    sliding = [kind == "sliding_attention" for kind in body.layer_types] or [False] * count
    if len(sliding) != count:
        rule = f"it must have an entry for each of the {count} layers"
        raise refusal(f"{prefix}layer_types", body.layer_types, rule)
    if any(sliding) and body.sliding_window < 1:
        rule = "a sliding layer needs a window of at least 1"
        raise refusal(f"{prefix}sliding_window", body.sliding_window or None, rule)
    return tuple(
        AttentionWindow(
            _first(head.is_causal, head.causal, slides and not head.sliding_window_non_causal),
            body.sliding_window if slides else None,
        )
        for slides in sliding
    )


def _rope(body: _Body, prefix: str) -> tuple[tuple[float, ...], float]:
    """The frequencies and the amplitude of plain RoPE or of YaRN."""
    given = body.rope_parameters and body.rope_parameters.model_fields_set
    name, dim = "rope_parameters" if given else "rope_scaling", body.head_dim
    rope: _Rope = getattr(body, name) or _Rope()
    theta = rope.rope_theta or body.rope_theta
    plain = tuple(theta ** (-2 * pair / dim) for pair in range(dim // 2))
    if (rope.rope_type or rope.type) == "default":
        return plain, 1.0
    if theta <= 1:
        raise refusal(f"{prefix}{name}.rope_theta", theta, "YaRN needs a number above 1")
    factor, length = rope.factor, rope.original_max_position_embeddings
    if factor is None or length is None:
        key = "original_max_position_embeddings" if factor else "factor"
        raise refusal(f"{prefix}{name}.{key}", None, "YaRN needs it")

    def pair_turning(turns: float) -> float:
        return dim * math.log(length / (2 * math.pi * turns)) / (2 * math.log(theta))

    low = max(math.floor(pair_turning(rope.beta_fast)), 0)
    high = min(math.ceil(pair_turning(rope.beta_slow)), dim - 1)
    ramp = (min(max((pair - low) / (high - low or 1e-3), 0), 1) for pair in range(dim // 2))
    blended = tuple(omega * (1 - r + r / factor) for omega, r in zip(plain, ramp, strict=True))
    return blended, rope.attention_factor or 1 + 0.1 * math.log(max(factor, 1))
