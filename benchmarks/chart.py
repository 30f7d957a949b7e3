"""The headline chart, from the results of versus.py. Needs matplotlib.

python benchmarks/chart.py results.json docs/decode.svg
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

STEPS = {
    "1x1": "1 request",
    "2x1": "2 requests",
    "4x1": "4 requests",
    "8x1": "8 requests",
    "64x1": "64 requests",
    "1x1@131072": "1 request, 131,072 tokens",
}


def draw(axes: plt.Axes, rows: list[dict]) -> None:
    places, peer = range(len(rows)), [row["peer"]["ms"] for row in rows]
    ours, floors = ([row[key] for row in rows] for key in ("ms", "floor_ms"))
    upper, lower = ([place + shift for place in places] for shift in (-0.2, 0.2))
    bars = axes.barh(upper, peer, 0.4, color="#b4b9c2", label="vLLM's Hopper kernels")
    axes.bar_label(bars, fmt="%.1f", padding=3)
    bars = axes.barh(lower, ours, 0.4, color="#2563c9", label="this project")
    labels = [f"{a:.1f}  ({b / a:.1f}×)" for a, b in zip(ours, peer, strict=True)]
    axes.bar_label(bars, labels, padding=3, weight="bold")
    axes.plot(floors, lower, "|", color="#f5a623", mew=2, ms=11, label="memory floor")
    axes.set_yticks(places, [STEPS[row["label"]] for row in rows])
    axes.set(title=rows[0]["target"], xlabel="ms a decode step", xmargin=0.2)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    rows = [row for row in json.loads(args.results.read_text()) if row["label"] in STEPS]
    targets = list(dict.fromkeys(row["target"] for row in rows))
    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    figure = plt.figure(figsize=(4.5 * len(targets), 3.4), layout="constrained")
    (panels,) = figure.subplots(1, len(targets), sharex=True, sharey=True, squeeze=False)
    for axes, target in zip(panels, targets, strict=True):
        draw(axes, [row for row in rows if row["target"] == target])
    panels[0].invert_yaxis()
    panels[-1].legend(frameon=False)
    figure.suptitle(f"One rank of 16 on an {rows[0]['gpu']}: random weights, exchanges in loopback")
    figure.savefig(args.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
