"""The tower's dimensions and the preprocessing settings of a checkpoint. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from kimi_k3_vl.config.model import ModelConfig, read_json
from kimi_k3_vl.config.schema import Count, Natural, Positive, Schema, only, refusal
from kimi_k3_vl.errors import ConfigError

BOARD_SQUARE, BOARD_WHITE, BOARD_GREY = 8, 255, 180  # the background of transparent pixels


class _Tower(Schema):
    patch_size: Count
    init_pos_emb_height: Count
    init_pos_emb_width: Count
    vt_hidden_size: Count
    vt_num_hidden_layers: Count
    vt_num_attention_heads: Count
    vt_intermediate_size: Count
    qkv_hidden_size: Count
    mm_hidden_size: Count | None = None
    text_hidden_size: Count
    projector_ln_eps: Positive
    activation_func: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    attn_bias: Literal[False] = False
    linear_bias: Literal[False] = False
    patch_embed_proj_bias: Literal[False] = False
    merge_kernel_size: Annotated[tuple[int, ...], only((2, 2))] = (2, 2)
    merge_type: Literal["sd2_tpool"] = "sd2_tpool"
    mlp_type: Literal["mlp2"] = "mlp2"
    mm_projector_type: Literal["patchmergerv2"] = "patchmergerv2"
    norm_type: Literal["rmsnorm"] = "rmsnorm"
    pos_emb_interpolation_mode: Literal["bilinear"] = "bilinear"
    pos_emb_type: Literal["divided_fixed"] = "divided_fixed"
    projector_hidden_act: Literal["gelu"] = "gelu"


class _Composite(Schema):
    vision_config: _Tower
    media_placeholder_token_id: Natural


class _Background(Schema):
    pattern: Literal["chessboard"] = "chessboard"
    chessboard_square_on_top_left: Literal[True] = True
    chessboard_square_size: Annotated[int, only(BOARD_SQUARE)] = BOARD_SQUARE
    chessboard_white_value: Annotated[int, only(BOARD_WHITE)] = BOARD_WHITE
    chessboard_gray_value: Annotated[int, only(BOARD_GREY)] = BOARD_GREY


class _Pixels(Schema):
    in_patch_limit: Count
    patch_limit_on_one_side: Count
    patch_size: Count | None = None
    image_mean: Annotated[tuple[float, ...], only((0.5,) * 3)] = (0.5,) * 3
    image_std: Annotated[tuple[float, ...], only((0.5,) * 3)] = (0.5,) * 3
    merge_kernel_size: Literal[2] = 2
    fixed_output_tokens: None = None
    transparent_bg_fill_stage: Literal["after_resize"] = "after_resize"
    transparent_bg_config: _Background | None = None


@dataclass(frozen=True)
class VisionConfig:
    placeholder_id: int
    patch: int  # pixels on the side of a patch; a token is 2 x 2 patches
    table_shape: tuple[int, int]  # of the learned positions
    width: int
    num_layers: int
    heads: int
    head_dim: int
    mlp_width: int
    text_width: int
    projector_eps: float

    @classmethod
    def of(cls, config: ModelConfig) -> "VisionConfig | None":
        """None for a checkpoint that has only the text model."""
        if config.raw.get("vision_config") is None:
            return None
        composite = _Composite.parse(config.raw)
        tower = composite.vision_config
        width, heads = tower.vt_hidden_size, tower.vt_num_attention_heads
        if tower.mm_hidden_size not in (None, width):
            rule = f"it must equal vt_hidden_size, {width}"
            raise refusal("vision_config.mm_hidden_size", tower.mm_hidden_size, rule)
        if (qkv := tower.qkv_hidden_size) % (4 * heads):
            rule = f"it must be a multiple of 4 x {heads} heads"
            raise refusal("vision_config.qkv_hidden_size", qkv, rule)
        return cls(
            placeholder_id=composite.media_placeholder_token_id,
            patch=tower.patch_size,
            table_shape=(tower.init_pos_emb_height, tower.init_pos_emb_width),
            width=width,
            num_layers=tower.vt_num_hidden_layers,
            heads=heads,
            head_dim=qkv // heads,
            mlp_width=tower.vt_intermediate_size,
            text_width=tower.text_hidden_size,
            projector_eps=tower.projector_ln_eps,
        )

    def patch_limits(self, directory: str | Path) -> tuple[int, int]:
        """The most patches in an image before padding, and on one side."""
        path = Path(directory, "preprocessor_config.json")
        raw = read_json(path)
        try:
            pixels = _Pixels.parse(raw, "media_proc_cfg")
            if pixels.patch_size not in (None, self.patch):
                rule = f"it must equal the vision tower's, {self.patch}"
                raise refusal("media_proc_cfg.patch_size", pixels.patch_size, rule)
            return pixels.in_patch_limit, pixels.patch_limit_on_one_side
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None
