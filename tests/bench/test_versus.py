"""`benchmarks/versus.py`, with a stand-in for each side."""

import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "versus.py"
# A step of R requests takes R times `scale` milliseconds, and the last layout fails.
SIDE = """
import json, sys
flag = lambda name: sys.argv[sys.argv.index(name) + 1]
assert "tp16ep1" not in sys.argv
rows = [{{"ms": {scale} * int(step.split("x")[0])}} for step in flag("--steps").split(",")]
json.dump(rows, open(flag("--json"), "w"))
"""


def test_a_run_that_is_cut_short_keeps_both_sides_of_its_finished_targets(tmp_path):
    (cli := tmp_path / "kimi_k3_vl" / "cli").mkdir(parents=True)
    (cli.parent / "__init__.py").touch()
    (cli / "main.py").write_text(SIDE.format(scale='int(flag("--pp"))'))
    (tmp_path / "rank_step.py").write_text(SIDE.format(scale=5))
    (tmp_path / "humming.zip").touch()
    command = [sys.executable, SCRIPT, ".", "--steps", "1x1,8x1@4096", "--json", "rows.json"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert [(row["label"], row["ms"], row["peer"]["ms"]) for row in rows] == [
        ("1x1", 2, 5),
        ("8x1@4096", 16, 40),
        ("1x1", 1, 5),
        ("8x1@4096", 8, 40),
    ]
