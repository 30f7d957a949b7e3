"""What all the commands share."""

import pytest

from kimi_k3_vl import __version__
from kimi_k3_vl.cli.main import main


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
