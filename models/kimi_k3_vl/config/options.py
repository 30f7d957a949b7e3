"""An engine's settings, under the names of TensorRT-LLM's YAML keys. Imports no torch."""

import difflib
import functools
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from kimi_k3_vl.config import ignored
from kimi_k3_vl.config.deployment import TOKENS_PER_PAGE, Deployment, Mapping
from kimi_k3_vl.config.drafter import DrafterConfig
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.errors import ConfigError


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _mode(value: Any) -> Any:
    """YAML reads a bare `off` as false."""
    return "off" if value is False else _lower(value)


def _decoding_type(value: Any) -> Any:
    return {"dspark": "DSpark", "dflash": "DFlash"}.get(_lower(str(value)), value)


def _names(value: Any) -> Any:
    """A flag gives a list as one text."""
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _variables(value: Any) -> Any:
    """YAML reads a bare 1 as a number."""
    if not isinstance(value, dict):
        return value or {}
    return {name: str(text) for name, text in value.items()}


Count = Annotated[int, Field(ge=1), BeforeValidator(_no_boolean)]
Split = Annotated[Count | None, BeforeValidator(lambda size: None if size == -1 else size)]
AnyCase = BeforeValidator(_lower)


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class CudaGraphConfig(_Section):
    batch_sizes: list[Count] | None = None
    max_batch_size: Annotated[int, Field(ge=0)] = 0  # Zero leaves it to the host.
    enable_padding: bool = True
    num_tokens: list[Count] | None = None  # Steps with prompts are padded to these token counts.


class KvCacheConfig(_Section):
    dtype: Annotated[Literal["auto", "bfloat16", "fp8", "nvfp4"], AnyCase] = "auto"
    tokens_per_block: Count = TOKENS_PER_PAGE
    enable_block_reuse: bool = False
    max_state_snapshots: Count | None = None
    use_kv_cache_manager_v2: Annotated[bool | Literal["auto"], AnyCase] = "auto"
    mamba_ssm_cache_dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], AnyCase] = (
        "auto"
    )
    free_gpu_memory_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.9
    max_tokens: Count | None = None


class SpeculativeConfig(_Section):
    decoding_type: Annotated[Literal["DSpark", "DFlash"], BeforeValidator(_decoding_type)]
    speculative_model: str = Field(
        min_length=1, validation_alias=AliasChoices("speculative_model", "speculative_model_dir")
    )
    max_draft_len: Count | None = None
    max_concurrency: Count | None = None  # Steps with more requests have no drafts.
    # A request that stays below this stops drafting for a while.
    acceptance_length_threshold: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 1.5
    # These may only repeat what the drafter's own config says.
    block_size: Count | None = None
    mask_token_id: int | None = None
    target_layer_ids: tuple[int, ...] | None = None

    def drafter(self, target: ModelConfig, locate: Callable[[str], Path]) -> DrafterConfig:
        drafter = DrafterConfig.load(locate(self.speculative_model), self.max_draft_len)
        if drafter.kind != self.decoding_type:
            raise ConfigError(
                f"option speculative_config.decoding_type is {self.decoding_type}, but "
                f"{self.speculative_model} is a {drafter.kind} drafter"
            )
        for key, own in (
            ("block_size", drafter.trained_block),
            ("mask_token_id", drafter.mask_token),
            ("target_layer_ids", drafter.taps),
        ):
            if (given := getattr(self, key)) not in (None, own):
                raise ConfigError(
                    f"option speculative_config.{key} is {given}, but {self.speculative_model} "
                    f"was trained with {own}; remove it"
                )
        drafter.check_fits(target)
        return drafter


class Options(_Section):
    """Holds whatever routing can judge, which is more than the embedded runner can run."""

    tensor_parallel_size: Count = 1
    pipeline_parallel_size: Count = 1
    pp_partition: Annotated[list[Count] | None, BeforeValidator(_names)] = None
    context_parallel_size: Annotated[int, Field(ge=1, le=1)] = 1
    decode_context_parallel_size: Count = 1
    moe_tensor_parallel_size: Split = None
    moe_expert_parallel_size: Split = None
    enable_attention_dp: bool = False
    gpus_per_node: Count | None = None
    allreduce_strategy: Annotated[Literal["auto", "mnnvl", "nccl"], AnyCase] = "auto"
    modeling_v2: Annotated[Literal["off", "auto", "require"] | None, BeforeValidator(_mode)] = None
    backend: Annotated[Literal["pytorch"], AnyCase] = "pytorch"
    dtype: Annotated[Literal["auto", "bfloat16", "float32"], AnyCase] = "auto"
    load_format: Annotated[Literal["auto", "dummy"], AnyCase] = "auto"
    loopback: bool = False
    tokenizer: Path | None = None
    allowed_media_domains: Annotated[list[str], BeforeValidator(_names)] = []
    allowed_local_media_path: Annotated[Path | None, BeforeValidator(lambda p: p or None)] = None
    trust_remote_code: bool = False  # It has no effect, as a checkpoint's code is never run.
    max_batch_size: Count = 32
    max_num_tokens: Count = 8192
    max_seq_len: Annotated[Count, Field(ge=2)] | None = None
    enable_chunked_prefill: bool = True
    max_prefill_tokens_while_decoding: Count | None = 2048
    disable_overlap_scheduler: bool = False
    stream_interval: Count = 1
    cuda_graph_config: CudaGraphConfig | None = Field(default_factory=CudaGraphConfig)
    kv_cache_config: KvCacheConfig = Field(default_factory=KvCacheConfig)
    speculative_config: SpeculativeConfig | None = None
    env_overrides: Annotated[dict[str, str], BeforeValidator(_variables)] = {}
    ignored_keys: tuple[str, ...] = ()  # `from_dict` lists here the keys that it set aside.

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Options":
        options, faults = cls.salvage(values)
        if faults:
            raise ConfigError("; ".join(faults))
        return options

    @classmethod
    def salvage(cls, values: dict[str, Any]) -> "tuple[Options, list[str]]":
        """The options without the keys that are at fault, and what each fault is."""
        kept, keys = ignored.set_aside(values)
        kept = {"ignored_keys": keys} | kept
        try:
            return cls.model_validate(kept), []
        except ValidationError as error:
            faults = error.errors()
        for fault in faults:
            name, *inner = map(str, fault["loc"])
            if inner and name in _SECTIONS and inner[0] in kept.get(name, ()):
                del kept[name][inner[0]]
            else:
                kept.pop(name, None)
        # A section that has lost a key which it needs goes too.
        return cls.salvage(kept)[0], list(map(_describe, faults))

    @classmethod
    def load(
        cls,
        path: str | Path | None = None,
        flags: dict[str, Any] | None = None,
        assignments: Iterable[str] = (),
    ) -> "Options":
        return cls.from_dict(read_values(path, flags or {}, assignments))

    @property
    def mapping(self) -> Mapping:
        return Mapping(
            tp_size=self.tensor_parallel_size,
            pp_size=self.pipeline_parallel_size,
            moe_tp_size=self.moe_tensor_parallel_size,
            moe_ep_size=self.moe_expert_parallel_size,
            attention_dp=self.enable_attention_dp,
            pp_partition=None if self.pp_partition is None else tuple(self.pp_partition),
            dcp_size=self.decode_context_parallel_size,
        )

    def deployment(
        self, config: ModelConfig, arch: str, locate: Callable[[str], Path] = Path
    ) -> Deployment:
        """Reads the drafter's config, in the folder that `locate` gives for its name."""
        cache, speculation = self.kv_cache_config, self.speculative_config
        dtype = "bfloat16" if self.dtype == "auto" else self.dtype
        state_dtype = cache.mamba_ssm_cache_dtype
        return Deployment(
            config=config,
            mapping=self.mapping,
            arch=arch,
            dtype=dtype,
            kv_dtype="auto" if cache.dtype == dtype else cache.dtype,
            state_dtype="float32" if state_dtype == "auto" else state_dtype,
            tokens_per_block=cache.tokens_per_block,
            block_reuse=cache.enable_block_reuse,
            speculation=speculation.decoding_type if speculation else None,
            drafter=speculation.drafter(config, locate) if speculation else None,
        )


_SECTIONS: dict[str, type[_Section]] = {
    "cuda_graph_config": CudaGraphConfig,
    "kv_cache_config": KvCacheConfig,
    "speculative_config": SpeculativeConfig,
}


def read_values(
    path: str | Path | None, flags: dict[str, Any], assignments: Iterable[str]
) -> dict[str, Any]:
    """`PATH=VALUE` assignments beat flags, which beat the YAML file.

    Flags are keyed by dotted path, and those that are None were not given.
    """
    values = read_yaml(Path(path)) if path is not None else {}
    for key, value in flags.items():
        if value is not None:
            _assign(values, key, value)
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise ConfigError(f"--set takes PATH=VALUE, not {assignment!r}")
        _assign(values, key.strip(), _parse_yaml(text, f"the value of --set {key}"))
    return values


def _describe(error: Any) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "missing":
        return f"option {key} is missing"
    if error["type"] == "model_type":
        return f"option {key} is {error['input']!r}: it must hold keys and values"
    if error["type"] != "extra_forbidden":
        rule = error["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        return f"option {key} is {error['input']!r}: {rule}"
    if (allowed := ignored.RESTRICTED.get(key)) is not None:
        remedy = f"set it to {allowed[0]}" if allowed else "remove it"
        return f"option {key} is {error['input']!r}, which is not supported; {remedy}"
    known = list(Options.model_fields)
    known += [f"{name}.{field}" for name, cls in _SECTIONS.items() for field in cls.model_fields]
    known += sorted({*ignored.KEYS, *ignored.RESTRICTED})
    close = [path for path in known if path.endswith(f".{key}")]
    close = close or difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.8)
    hint = f" (did you mean {close[0]}?)" if close else ""
    return f"option {key} is unknown or not supported{hint}"


class _Loader(yaml.SafeLoader):
    """PyYAML would keep only the last of two equal keys, and so drop a whole section."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = Counter(str(key.value) for key, _ in node.value)
        if repeated := [key for key, count in keys.items() if count > 1]:
            raise ValueError(f"{repeated[0]} is set twice")
        return super().construct_mapping(node, deep)


def _parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark: Any = error.problem_mark or error.context_mark
        line = mark.get_snippet(indent=0, max_length=160).split("\n")[0]
        # The line is quoted with escapes, which show a tab or a no-break space for what it is.
        place = f"line {mark.line + 1}, {line!r}"
        raise ConfigError(f"{source} is not valid YAML at {place}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from None


_parse_yaml_once = functools.lru_cache(maxsize=8)(_parse_yaml)


def read_yaml(path: Path, shared: bool = False) -> dict[str, Any]:
    """With `shared`, equal bytes are parsed once, and the caller must not change the result."""
    try:
        values = (_parse_yaml_once if shared else _parse_yaml)(path.read_bytes(), str(path))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if values is not None and not isinstance(values, dict):
        raise ConfigError(f"{path} must hold `key: value` lines, not a {type(values).__name__}")
    return values or {}


def _assign(values: dict[str, Any], path: str, value: Any) -> None:
    *sections, key = path.split(".")
    for section in sections:
        if values.get(section) is None:
            values[section] = {}
        values = values[section]
        if not isinstance(values, dict):
            raise ConfigError(f"cannot set {path}: {section} is {values!r}, not a section")
    values[key] = value
