"""How each projection of a target divides its work, for each architecture and token tile."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field

from kimi_k3_vl.config.options import read_yaml
from kimi_k3_vl.config.schema import Schema
from kimi_k3_vl.config.thresholds import TOKEN_TILES, token_tile
from kimi_k3_vl.errors import ConfigError

FILE_NAME = "tilings.yaml"
DEFAULT_ARCH = "sm_90"  # An architecture without a section of its own takes this one's.
AT_ONCE = -1

_HEADER = """\
# Architecture, call site, token tile, tiling. A tile without a line takes the line above it.
# `kimi-k3 tune --write` rewrites this file, and docs/tuning.md describes the fields.
"""


class Tiling(Schema):
    """A field decides only how fast a product is, and the order in which its terms are added."""

    model_config = ConfigDict(extra="forbid", strict=True)

    # At most this many thread blocks share the matrix, unless each would then get too many rows.
    blocks: Annotated[int, Field(ge=1, le=4096)] = 132
    # This many blocks form a cluster that shares its rows and divides the columns (split-K).
    splits: Annotated[int, Field(ge=1, le=8)] = 1
    # A block's pipeline has this much shared memory, which fills before the input is ready.
    pipeline_kib: Annotated[int, Field(ge=1, le=208)] = 96
    # By then, this much more of the block's weights is prefetched into L2.
    l2_kib: Annotated[int, Field(ge=0, le=4096)] = 0
    # Those early loads keep to this many bytes a clock for each block.
    pace: Annotated[int, Field(ge=1, le=4096)] = 16
    # The next launch may start once this much of the work is done, or with -1, before the input
    # is ready.
    release_percent: Annotated[int, Field(ge=AT_ONCE, le=100)] = 0


@dataclass(frozen=True)
class Tilings:
    """One architecture's section of a target's file. Every site has an entry for every tile."""

    path: Path
    arch: str
    early_sites: Collection[str]  # Only these may release the next launch at once.
    sites: dict[str, dict[int, Tiling]]

    @classmethod
    def load(
        cls, folder: Path, arch: str, sites: Collection[str], early_sites: Collection[str]
    ) -> "Tilings":
        path = folder / FILE_NAME
        sections = read_yaml(path, shared=True)  # Every rank in this process reads it.
        name = arch if arch in sections else DEFAULT_ARCH
        section = sections.get(name)
        if not isinstance(section, dict):
            raise ConfigError(f"{path} has no section {name}")
        if wrong := sorted(map(str, section.keys() ^ set(sites))):
            raise ConfigError(
                f"{path}: {name} {'lacks' if wrong[0] in sites else 'has the unknown'} site "
                f"{wrong[0]}; the sites are {', '.join(sites)}"
            )
        tilings = cls(path, arch, early_sites, {site: {} for site in sites})
        for site in sites:
            try:
                tilings._read_site(site, section[site])
            except ConfigError as error:
                raise ConfigError(f"{path}: {name}, {site}: {error}") from None
        return tilings

    def get(self, site: str, tokens: int) -> Tiling:
        return self.sites[site][token_tile(tokens)]

    def set(self, site: str, tile: int, tiling: Tiling) -> None:
        if tiling.release_percent == AT_ONCE and site not in self.early_sites:
            raise ConfigError(
                f"release_percent is {AT_ONCE}, which would let a later launch read a residual "
                "before it is written; this site needs 0 or more"
            )
        # Each entry is an object of its own, so that a recorded call tells its site.
        self.sites[site][tile] = tiling.model_copy()

    def text(self) -> str:
        """The whole file, with this section in place of the architecture's former one."""
        own = {site: _without_repeats(tiles) for site, tiles in self.sites.items()}
        lines = []
        for arch, section in (read_yaml(self.path) | {self.arch: own}).items():
            lines.append(f"{arch}:")
            for site, tiles in section.items():
                lines.append(f"  {site}:")
                for tile, fields in tiles.items():
                    pairs = ", ".join(f"{name}: {value}" for name, value in fields.items())
                    lines.append(f"    {tile}: {{{pairs}}}")
        return _HEADER + "".join(f"{line}\n" for line in lines)

    def _read_site(self, site: str, tiles: Any) -> None:
        if not isinstance(tiles, dict) or TOKEN_TILES[0] not in tiles or tiles.keys() - TOKEN_TILES:
            raise ConfigError(f"the keys must be among the tiles {TOKEN_TILES}, and have the first")
        fields = None
        for tile in TOKEN_TILES:
            if not isinstance(fields := tiles.get(tile, fields), dict):
                raise ConfigError(f"tile {tile} must hold fields, as in {{blocks: 112}}")
            self.set(site, tile, Tiling.parse({str(k): v for k, v in fields.items()}))


def _without_repeats(tiles: dict[int, Tiling]) -> dict[int, dict[str, int]]:
    runs = groupby(tiles, lambda tile: tiles[tile].model_dump(exclude_defaults=True))
    return {next(run): fields for fields, run in runs}
