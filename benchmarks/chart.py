"""The headline chart, from the results of versus.py. Needs matplotlib.

python benchmarks/chart.py results.json docs/steps.svg
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

STEPS = {
    "1x1": "decode, 1 request",
    "8x1": "decode, 8 requests",
    "64x1": "decode, 64 requests",
    "16x1@65536": "decode, 16 requests of 64K",
    "4x8@65536": "verify drafts, 4 requests of 64K",
    "1x2048@65536": "append 2,048 tokens, to 64K",
    "1x8192": "prefill 8,192 tokens",
    "1x8192@131072": "append 8,192 tokens, to 128K",
}


def draw(axes: plt.Axes, rows: list[dict]) -> None:
    """The steps' times differ a hundredfold, so each is drawn as a share of the peer's."""
    places, times = range(len(rows)), [(row["ms"], row["peer"]["ms"]) for row in rows]
    upper, lower = ([place + shift for place in places] for shift in (-0.2, 0.2))
    bars = axes.barh(upper, 1, 0.4, color="#b4b9c2", label="vLLM's Hopper kernels")
    axes.bar_label(bars, [f"{peer:.1f} ms" for _, peer in times], padding=3)
    shares = [ours / peer for ours, peer in times]
    bars = axes.barh(lower, shares, 0.4, color="#2563c9", label="this project")
    labels = [f"{ours:.1f} ms  ({peer / ours:.1f}×)" for ours, peer in times]
    axes.bar_label(bars, labels, padding=3, weight="bold")
    axes.set_yticks(places, [STEPS[row["label"]] for row in rows])
    axes.set(xticks=[], xlim=(0, 1.15))
    axes.set_title(rows[0]["target"], loc="left")
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--targets", nargs="+", default=["tp8_moetp8ep1"], help="a panel for each")
    args = parser.parse_args()
    rows = json.loads(args.results.read_text())
    rows = [row for row in rows if row["label"] in STEPS and row["target"] in args.targets]
    if not rows:
        parser.error(f"{args.results} has no charted step of {', '.join(args.targets)}")
    targets = dict.fromkeys(row["target"] for row in rows)
    groups = [[row for row in rows if row["target"] == target] for target in targets]
    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    figure = plt.figure(figsize=(8, 1.2 + 0.45 * len(rows)), layout="constrained")
    heights = list(map(len, groups))
    panels = figure.subplots(len(groups), height_ratios=heights, squeeze=False)[:, 0]
    for axes, group in zip(panels, groups, strict=True):
        draw(axes, group)
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(f"A step of one rank on an {rows[0]['gpu']}: random weights, no link latency")
    figure.savefig(args.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
