import random
import re

import pytest

from kimi_k3_vl.tooling import drift, sync
from kimi_k3_vl.tooling.checkout import Checkout

FILLER = "".join(f"FILLER_{n} = {n}\n" for n in range(60))
ORIGINAL = """\
import torch

TILE = (64, 8)
SPLIT = 4


def project(x, weight):
    # One launch.
    y = gemv(x, weight, TILE)
    return y
"""
OPEN, CLOSE = "# >>> b: thinner experts\n", "# <<< b\n"
COPY = ORIGINAL.replace("TILE = (64, 8)\n", f"{OPEN}TILE = (32, 8)\n{CLOSE}")
COUNTED = COPY.replace("thinner experts", "thinner experts (replaces 1 line)")


@pytest.fixture
def targets(tmp_path):
    """Writes an original `a` and its copy `b`, given their `gemv.py`."""

    def write(original=ORIGINAL, copy=COPY, declaration='ORIGINAL = "a"\n'):
        for name, init, text in (("a", "", original), ("b", declaration, copy)):
            (tmp_path / name).mkdir(exist_ok=True)
            (tmp_path / name / "__init__.py").write_text(init)
            (tmp_path / name / "gemv.py").write_text(text)
            (tmp_path / name / "weights.py").write_text(FILLER)
        return tmp_path

    return write


def problems(folder):
    return "\n".join(drift.check(folder)).replace(f"{folder}/", "")


def synced(folder):
    sync.apply(sync.plan(folder))
    return (folder / "b" / "gemv.py").read_text()


def test_every_copy_in_this_checkout_matches_its_original():
    assert not drift.check(Checkout.find().targets), "run `kimi-k3 sync-targets`"


@pytest.mark.parametrize(
    "copy",
    [
        pytest.param(ORIGINAL, id="no block"),
        pytest.param(COPY, id="replacement"),
        pytest.param(COUNTED, id="counted replacement"),
        pytest.param(ORIGINAL.replace("SPLIT = 4\n", OPEN + CLOSE), id="deletion"),
        pytest.param(ORIGINAL.replace("SPLIT", f"{OPEN}X = 1\n{CLOSE}SPLIT"), id="insertion"),
        pytest.param(f"{OPEN}X = 1\n{CLOSE}{ORIGINAL}", id="insertion at the start"),
        pytest.param(f"{ORIGINAL}\n\n{OPEN}X = 1\n{CLOSE}", id="insertion at the end"),
        pytest.param(OPEN + "X = 1\n" + CLOSE, id="whole file"),
        pytest.param(COPY.replace(OPEN, f"\n{OPEN}").replace(CLOSE, f"{CLOSE}\n"), id="blanks"),
        pytest.param(COPY.replace("SPLIT = 4\n", f"{OPEN}SPLIT = 2\n{CLOSE}"), id="two touch"),
        pytest.param(COPY.replace("\n", "\r\n"), id="crlf"),
    ],
)
def test_a_difference_inside_a_block_passes_and_sync_leaves_it(targets, copy):
    folder = targets(copy=copy)
    assert problems(folder) == ""
    assert sync.plan(folder) == {}


def test_a_block_may_hide_a_line_that_also_ends_the_file(targets):
    original = "def f():\n    return 1\ndef g():\n    return 1\n"
    copy = f"def f():\n{OPEN}{CLOSE}    return 1\n"
    assert problems(targets(original, copy)) == ""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return y", "return -y"),
        ("# One launch.", "# Two launches."),
        ("    # One launch.\n", ""),
        ("    return y\n", "\n    return y\n"),
        ("    return y\n", "    return y \n"),
        ("SPLIT = 4", "SPLIT = 2"),
        ("import torch", "import torch as t"),
        ("SPLIT = 4", "EXTRA = 0\nSPLIT = 4"),
    ],
)
def test_any_other_difference_fails_and_sync_mends_it(targets, old, new):
    folder = targets(copy=COPY.replace(old, new))
    assert "outside any marked block" in problems(folder)
    assert synced(folder) == COPY


def test_a_failure_shows_both_ranges_with_five_lines_of_each(targets):
    added = "".join(f"    step_{n}()\n" for n in range(7))
    report = problems(targets(copy=COPY.replace("    y = gemv(x, weight, TILE)\n", added)))
    assert report.splitlines()[1:] == [
        "  a/gemv.py:9-9",
        "  -     y = gemv(x, weight, TILE)",
        "  b/gemv.py:11-17",
        *(f"  +     step_{n}()" for n in range(5)),
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (": thinner experts", "", "3: the block gives no reason"),
        ("thinner experts", "(replaces 1 line)", "3: the block gives no reason"),
        (OPEN, OPEN + OPEN, "4: a block opens inside the one from line 3"),
        (CLOSE, "", "3: the block is never closed"),
        (OPEN, "", "4: this closes no block"),
        ("<<< b", "<<< b done", "5: the marker must be `# <<< b` and nothing more"),
        (">>> b", ">>> c", "3: the marker must be `# >>> b: REASON`"),
        ("(32, 8)", "(64, 8)", "3: the block no longer differs"),
        (CLOSE, f"{CLOSE}SPLIT = 4\n{OPEN}{CLOSE}<", "7: the block no longer differs"),
        ("experts", "experts (replaces 3 lines)", "3: the block says that it replaces 3, but"),
    ],
)
def test_a_bad_block_is_named_with_its_line(targets, old, new, message):
    copy = COPY.replace(old, new).replace("<SPLIT = 4\n", "")
    assert f"b/gemv.py:{message}" in problems(targets(copy=copy))


def test_an_original_has_no_markers(targets):
    folder = targets(original=COPY.replace("32", "64"))
    assert "a/gemv.py:3: a marker in a target that declares no ORIGINAL" in problems(folder)
    with pytest.raises(ValueError, match=r"gemv\.py:3: a marker"):
        sync.plan(folder)


@pytest.mark.parametrize(("lines", "passes"), [(15, True), (16, False)])
def test_blocks_cover_at_most_a_fifth_of_a_copy(targets, lines, passes):
    # With its markers the block has 17 or 18 lines, beside 69 unmarked ones.
    folder = targets(copy=COPY.replace("TILE = (32, 8)\n", "TILE = 0\n" * lines))
    assert problems(folder) == (
        "" if passes else "b: marked blocks cover 18 of its 87 lines, and may cover at most 20%"
    )


def test_a_copy_has_its_originals_files_but_for_those_that_it_omits(targets):
    folder = targets()
    (folder / "a" / "decode_drafter.py").write_text("DRAFTS = 7\n")
    assert "b/decode_drafter.py: missing" in problems(folder)
    targets(declaration='ORIGINAL = "a"\nOMITTED = ("decode_drafter.py",)\n')
    assert problems(folder) == ""
    assert sync.plan(folder) == {}
    (folder / "a" / "decode_drafter.py").rename(folder / "b" / "decode_drafter.py")
    assert "OMITTED names decode_drafter.py, which the original does not have" in problems(folder)
    assert "b/decode_drafter.py: this file is declared OMITTED" in problems(folder)
    assert "b/decode_drafter.py: this file is not in the original" in problems(targets())


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ("", "a marker in a target that declares no ORIGINAL"),
        ('ORIGINAL = "c"', "'c', which is not a target"),
        ('ORIGINAL = "b"', "'b', which is itself a copy"),
        ("ORIGINAL = a", "ORIGINAL must be a literal"),
        ('ORIGINAL = "a"\nOMITTED = ("x.py")', "OMITTED must be a tuple"),
    ],
)
def test_a_copy_declares_a_real_original(targets, declaration, message):
    assert message in problems(targets(declaration=declaration))


@pytest.mark.parametrize("copy", [COPY, COUNTED], ids=["uncounted", "counted"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("    return y\n", "    y = norm(y)\n    return y\n"),
        ("    # One launch.\n", ""),
        ("SPLIT = 4\n", "SPLIT = 8\n"),
        ("SPLIT = 4\n", "del torch\n"),
        ("SPLIT = 4\n", ""),
        ("import torch\n", '"""Projections."""\n\nimport torch\n'),
        ("import torch\n", "import numpy\n"),
    ],
)
def test_sync_carries_an_edit_and_keeps_the_block(targets, copy, old, new):
    folder = targets(ORIGINAL.replace(old, new), copy)
    assert synced(folder) == copy.replace(old, new)
    assert problems(folder) == ""


@pytest.mark.parametrize(
    ("old", "new"),
    [("SPLIT", "WARPS = 2\nSPLIT"), ("import torch\n\n", "import torch\n\nWARPS = 2\n")],
)
def test_a_counted_block_does_not_swallow_a_line_added_beside_it(targets, old, new):
    folder = targets(ORIGINAL.replace(old, new), COUNTED)
    assert "- WARPS = 2" in problems(folder)
    assert synced(folder) == COUNTED.replace(old, new)


def test_sync_carries_an_edit_of_the_only_line_between_two_blocks(targets):
    original = "A = (1, 2)\n# The middle line.\nB = [3, 4]\n"
    copy = f"{OPEN}A = (1, 0)\n{CLOSE}# The middle line.\n{OPEN}B = [3, 0]\n{CLOSE}"
    folder = targets(original.replace("middle", "second"), copy)
    assert synced(folder) == copy.replace("middle", "second")


def test_sync_refuses_to_guess_and_writes_nothing(targets):
    copy = ORIGINAL.replace("TILE = (64, 8)\n", OPEN + CLOSE)
    folder = targets(ORIGINAL.replace("SPLIT = 4", "del torch"), copy)
    with pytest.raises(ValueError, match=r"gemv\.py:3: the original changed next to this block"):
        synced(folder)
    assert (folder / "b" / "gemv.py").read_text() == copy


def test_sync_adds_and_removes_files_but_never_a_marked_block(targets):
    folder = targets()
    (folder / "a" / "weights.py").rename(folder / "a" / "loading.py")
    synced(folder)
    assert drift.source_files(folder / "b") == ["gemv.py", "loading.py"]
    (folder / "a" / "gemv.py").unlink()
    with pytest.raises(ValueError, match="has marked blocks but no original"):
        synced(folder)


def test_after_random_edits_sync_either_refuses_or_ends_the_drift_and_keeps_each_block(targets):
    rng, merged = random.Random(0), 0
    for _ in range(200):
        lines = ORIGINAL.splitlines(keepends=True)
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(lines) + 1)
            lines[at : at + rng.randrange(2)] = rng.choices(["\n", ")\n", "n = 1\n"], k=at % 3)
        folder = targets("".join(lines), copy := rng.choice([COPY, COUNTED]))
        try:
            text = synced(folder)
        except ValueError as error:
            assert "by hand" in str(error)
            continue
        merged += 1
        assert re.search(r"(?s)# >>>.*<<< b\n", copy)[0] in text
        assert "outside any marked block" not in problems(folder)
    assert merged > 150
