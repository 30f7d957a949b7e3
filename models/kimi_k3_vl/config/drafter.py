"""A DFlash or DSpark drafter's `config.json`, flat or in the speculators format. No torch."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kimi_k3_vl.config.model import ModelConfig, Section, read_json
from kimi_k3_vl.errors import ConfigError

STREAM_VARIABLE = "KIMI_K3_AUX_ATTN_RES_STREAM"
MOST_DRAFTS = 15  # a target verifies at most 16 rows of a request
LONGEST_BLOCK = 64  # a padding request has one page
USUAL_DRAFTS = 7  # with the anchor, the 8 rows that the narrowest kernels take

_FLAT = {"DFlashDraftModel": "DFlash", "DSparkDraftModel": "DSpark", "Qwen3DSparkModel": "DSpark"}
_SPECULATORS = {"dflash": "DFlash", "dspark": "DSpark"}
_BODY_SWITCHES = {"model_type": "qwen3", "hidden_act": "silu", "attention_bias": False}
_HEAD_SWITCHES = {"markov_head_type": "vanilla", "attention_mode": "gqa", "fc_norm": False}
_ROPE_SWITCHES = {
    "partial_rotary_factor": 1,
    "mscale": None,
    "mscale_all_dim": None,
    "truncate": True,
}


@dataclass(frozen=True)
class AttentionWindow:
    """Which keys a layer's queries see."""

    causal: bool
    window: int | None  # keys are nearer to their query than this


@dataclass(frozen=True)
class DrafterConfig:
    directory: Path
    kind: str  # "DFlash" or "DSpark"
    drafts: int
    block: int  # the rows that are run, which may be fewer than were trained
    first_slot: int  # the row that gives the first draft
    mask_token: int
    taps: tuple[int, ...]  # each is taken once that layer of the target has finished
    mixture: bool  # or else the taps are prefix sums
    mixture_source: str  # what decided that
    vocab_size: int
    hidden_size: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    windows: tuple[AttentionWindow, ...]  # one entry a layer
    frequencies: tuple[float, ...]  # RoPE's, for each pair of channels
    amplitude: float
    markov_rank: int  # 0 without that head
    confidence_width: int  # likewise. The head is never run: every draft is verified.

    @property
    def lookahead(self) -> int:
        """The positions, from the anchor's on, that a cycle writes to the caches."""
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
        fields, speculators = _Fields(raw, ""), "speculators_model_type" in raw
        kind = _kind(fields)
        body = Section(raw, "transformer_layer_config." if speculators else "")
        body.require(_BODY_SWITCHES)
        fields.require(_HEAD_SWITCHES)
        vocab, hidden = body.count("vocab_size"), body.count("hidden_size")
        if (reduced := fields.get("draft_vocab_size", vocab)) != vocab:
            raise fields.error(
                "draft_vocab_size", reduced, "a reduced vocabulary (d2t, t2d) is not implemented"
            )
        if (mask := fields.count("mask_token_id", least=0)) >= vocab:
            raise fields.error("mask_token_id", mask, f"it must be below vocab_size, {vocab}")
        heads, kv_heads = body.count("num_attention_heads"), body.count("num_key_value_heads")
        if heads % kv_heads:
            raise body.error("num_key_value_heads", kv_heads, f"it must divide the {heads} heads")
        if (dim := body.count("head_dim", least=2)) % 2:
            raise body.error("head_dim", dim, "RoPE needs an even number")

        first_slot, trained = int(not _anchor_drafts(fields, kind)), fields.count("block_size")
        most = min(trained - first_slot, MOST_DRAFTS)
        if not 1 <= (drafts := drafts or min(most, USUAL_DRAFTS)) <= most:
            raise fields.error(
                "block_size", trained, f"set max_draft_len ({drafts}) to at most {most}"
            )
        windows = _windows(body, fields)
        # A shorter block gives the first rows of the trained one only if no row sees a later one.
        block = (
            drafts + first_slot
            if all(attention_window.causal for attention_window in windows)
            else trained
        )
        if block > LONGEST_BLOCK:
            raise fields.error("block_size", trained, f"at most {LONGEST_BLOCK} is implemented")
        rank = fields.count("markov_rank", least=0) if fields.get("markov_rank") else 0
        confidence = hidden + rank * fields.flag("confidence_head_with_markov", False)
        return cls(
            directory, kind, drafts, block, first_slot, mask, _taps(fields, speculators),
            *_stream(fields, speculators), vocab, hidden, body.count("intermediate_size"), heads,
            kv_heads, dim, _number_or(body, "rms_norm_eps", 1e-6), windows, *_rope(body, dim), rank,
            confidence * fields.flag("enable_confidence_head", False),
        )  # fmt: skip


class _Fields(Section):
    """Trainers differ in which keys they put inside `dflash_config`. A null counts as absent."""

    def get(self, key: str, default: Any = None) -> Any:
        values = super().get(f"dflash_config.{key}"), super().get(key), default
        return next((value for value in values if value is not None), None)

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self.get(key, default), bool):
            raise self.error(key, value, "it must be true or false")
        return value


def _number_or(section: Section, key: str, default: float) -> float:
    return default if section.get(key) is None else section.number(key)


def _kind(fields: _Fields) -> str:
    if "speculators_model_type" in fields.raw:
        if str(name := fields.get("speculators_model_type")) not in _SPECULATORS:
            raise fields.error("speculators_model_type", name, "it must be dflash or dspark")
        return _SPECULATORS[name]
    if fields.get("model_type") == "k3_dspark":
        raise fields.error("model_type", "k3_dspark", "a drafter with MLA is not implemented")
    names = fields.get("architectures")
    if not isinstance(names, list) or not names or str(names[0]) not in _FLAT:
        raise fields.error("architectures", names, f"only {', '.join(_FLAT)} are implemented")
    if (projector := fields.get("projector_type")) not in (None, "dspark"):
        raise fields.error("projector_type", projector, 'only "dspark" is implemented')
    return "DSpark" if projector or fields.get("markov_rank") else _FLAT[names[0]]


def _anchor_drafts(fields: _Fields, kind: str) -> bool:
    """Whether each slot names the token after its own, so that the anchor's gives a draft too."""
    usual = kind == "DSpark"
    # Engines disagree on the speculators format's default, but its count of drafts tells.
    match fields.get("speculators_config.proposal_methods"):
        case [{"speculative_tokens": int(count)}, *_]:
            usual = count >= fields.count("block_size")
    return fields.flag("sample_from_anchor", fields.flag("shift_label", usual))


def _taps(fields: _Fields, speculators: bool) -> tuple[int, ...]:
    """The speculators format names the layer after each tap."""
    key, first = ("aux_hidden_state_layer_ids", 1) if speculators else ("target_layer_ids", 0)
    ids = fields.get(key)
    listed = isinstance(ids, list) and {type(layer) for layer in ids} == {int}
    if not listed or ids != sorted(set(ids)) or ids[0] < first:
        raise fields.error(key, ids, f"it must be a list of increasing layers, from {first} up")
    return tuple(layer - first for layer in ids)


def _stream(fields: _Fields, speculators: bool) -> tuple[bool, str]:
    if value := os.environ.get(STREAM_VARIABLE, "").strip():
        if value not in ("0", "1"):
            raise ConfigError(f"{STREAM_VARIABLE} is {value!r}; it must be 0 or 1")
        return value == "1", f"set by {STREAM_VARIABLE}"
    if (stream := fields.get("aux_hidden_stream")) is None:
        return not speculators, "the default of its format"
    if stream not in ("prefix", "attn_res"):
        raise fields.error("aux_hidden_stream", stream, "it must be prefix or attn_res")
    return stream == "attn_res", "set by aux_hidden_stream"


def _windows(body: Section, fields: _Fields) -> tuple[AttentionWindow, ...]:
    count, known = body.count("num_hidden_layers"), ("full_attention", "sliding_attention")
    kinds = body.get("layer_types") or [known[0]] * count
    if not isinstance(kinds, list) or len(kinds) != count or any(k not in known for k in kinds):
        rule = f"it must give {' or '.join(known)} for each of the {count} layers"
        raise body.error("layer_types", kinds, rule)

    def attention_window(slides: bool) -> AttentionWindow:
        usual = slides and not fields.flag("sliding_window_non_causal", False)
        causal = fields.flag("is_causal", fields.flag("causal", usual))
        return AttentionWindow(causal, body.count("sliding_window") if slides else None)

    return tuple(attention_window(kind == "sliding_attention") for kind in kinds)


def _rope(body: Section, dim: int) -> tuple[tuple[float, ...], float]:
    """The frequencies and the amplitude. Older configs say `rope_theta` and `rope_scaling`."""
    name = "rope_parameters" if body.get("rope_parameters") else "rope_scaling"
    rope = Section(body.raw, f"{body.prefix}{name}.")
    rope.require(_ROPE_SWITCHES)
    theta = _number_or(rope, "rope_theta", _number_or(body, "rope_theta", 10_000))
    plain = tuple(theta ** (-2 * pair / dim) for pair in range(dim // 2))
    if (kind := rope.get("rope_type", rope.get("type", "default"))) == "default":
        return plain, 1.0
    if kind != "yarn":
        raise rope.error("rope_type", kind, "only default and yarn are implemented")
    if theta <= 1:
        raise rope.error("rope_theta", theta, "YaRN needs a number above 1")
    factor, length = rope.number("factor"), rope.count("original_max_position_embeddings")

    def pair_turning(key: str, usual: int) -> float:
        turns = _number_or(rope, key, usual)
        return dim * math.log(length / (2 * math.pi * turns)) / (2 * math.log(theta))

    low = max(math.floor(pair_turning("beta_fast", 32)), 0)
    high = min(math.ceil(pair_turning("beta_slow", 1)), dim - 1)
    ramp = (min(max((pair - low) / (high - low or 1e-3), 0), 1) for pair in range(dim // 2))
    blended = tuple(omega * (1 - r + r / factor) for omega, r in zip(plain, ramp, strict=True))
    return blended, _number_or(rope, "attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
