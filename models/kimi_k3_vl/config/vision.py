"""The tower's dimensions and the preprocessing settings of a checkpoint. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path

from kimi_k3_vl.config.model import ModelConfig, Section, read_json
from kimi_k3_vl.errors import ConfigError

BOARD_SQUARE, BOARD_WHITE, BOARD_GREY = 8, 255, 180  # the background of transparent pixels

# Switches with the one value that is implemented. One that is absent is taken to have that value.
_TOWER_SWITCHES = {
    "activation_func": "gelu_pytorch_tanh",
    "attn_bias": False,
    "linear_bias": False,
    "patch_embed_proj_bias": False,
    "merge_kernel_size": [2, 2],
    "merge_type": "sd2_tpool",
    "mlp_type": "mlp2",
    "mm_projector_type": "patchmergerv2",
    "norm_type": "rmsnorm",
    "pos_emb_interpolation_mode": "bilinear",
    "pos_emb_type": "divided_fixed",
    "projector_hidden_act": "gelu",
}
_PIXEL_SWITCHES = {
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "merge_kernel_size": 2,
    "fixed_output_tokens": None,
    "transparent_bg_fill_stage": "after_resize",
    "transparent_bg_config.pattern": "chessboard",
    "transparent_bg_config.chessboard_square_size": BOARD_SQUARE,
    "transparent_bg_config.chessboard_square_on_top_left": True,
    "transparent_bg_config.chessboard_white_value": BOARD_WHITE,
    "transparent_bg_config.chessboard_gray_value": BOARD_GREY,
}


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
        tower = Section(config.raw, "vision_config.")
        width, heads = tower.count("vt_hidden_size"), tower.count("vt_num_attention_heads")
        tower.require(_TOWER_SWITCHES | {"mm_hidden_size": width})
        if (qkv := tower.count("qkv_hidden_size")) % (4 * heads):
            raise tower.error("qkv_hidden_size", qkv, f"it must be a multiple of 4 x {heads} heads")
        return cls(
            placeholder_id=Section(config.raw, "").count("media_placeholder_token_id", least=0),
            patch=tower.count("patch_size"),
            table_shape=(tower.count("init_pos_emb_height"), tower.count("init_pos_emb_width")),
            width=width,
            num_layers=tower.count("vt_num_hidden_layers"),
            heads=heads,
            head_dim=qkv // heads,
            mlp_width=tower.count("vt_intermediate_size"),
            text_width=tower.count("text_hidden_size"),
            projector_eps=tower.number("projector_ln_eps"),
        )

    def patch_limits(self, directory: str | Path) -> tuple[int, int]:
        """The most patches in an image before padding, and on one side."""
        path = Path(directory, "preprocessor_config.json")
        pixels = Section(read_json(path), "media_proc_cfg.")
        try:
            pixels.require(_PIXEL_SWITCHES | {"patch_size": self.patch})
            return pixels.count("in_patch_limit"), pixels.count("patch_limit_on_one_side")
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None
