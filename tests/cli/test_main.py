"""What all the commands share."""

import logging
import re

import pytest

from kimi_k3_vl import __version__
from kimi_k3_vl.cli.main import main
from kimi_k3_vl.ops.core import build
from tests import oracle


def test_version_prints_the_packages(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"kimi-k3 {__version__}\n"


def test_a_flag_takes_hyphens_or_underscores(capsys):
    flags = "--max-seq-len 4 --tool-parser=kimi_k3 --set dtype=float32 --ids 1,2,3,4,5"
    assert main(["generate", "demo", *flags.split()]) == 2
    assert "4 tokens" in capsys.readouterr().err
    assert main(["test-list", "--context", "l0_cpu", "--match_exact", "a-b_c"]) == 2
    assert "--match-exact is not valid JSON" in capsys.readouterr().err


def test_a_subcommands_flag_takes_either_too(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "serve", "--num_prompts", "many"])
    assert "--num-prompts: " in capsys.readouterr().err


def test_build_counts_its_kernels_as_they_are_finished(tmp_path, monkeypatch, caplog, capsys):
    monkeypatch.setenv("KIMI_K3_CACHE", str(tmp_path))
    monkeypatch.setattr(build, "_build", lambda kernel, arch: None)
    example = oracle.HERE.parents[1] / "examples" / "b300_1x8.yaml"
    flags = f"--model {oracle.HERE}/heads128 --config {example} --sm 10.3"
    with caplog.at_level(logging.INFO):
        assert main(["build", *flags.split()]) == 0
    total = int(re.match(r"(\d+) kernels in .*sm_103", capsys.readouterr().out)[1])
    counts = re.findall(rf"built kernel (\d+) of {total}: \w+", caplog.text)
    assert list(map(int, counts)) == list(range(1, total + 1))
