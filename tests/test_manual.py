"""What the README and the pages under docs/ tell a reader to type or to open is really there."""

import importlib
import re
import shlex
from pathlib import Path

import pytest

from kimi_k3_vl.cli.main import main
from kimi_k3_vl.config.options import Options

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "models" / "kimi_k3_vl"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEW_TARGET = "tp8_moetp2ep4"  # The manual has the reader create this one.

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """GitHub's ids for the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def commands(page):
    text = "".join(blocks(page, "sh")).replace("\\\n", " ")
    for line in re.findall(r"(?:kimi-k3|^on_cluster) ([a-z][^&|>\n]*)", text, re.MULTILINE):
        yield shlex.split(line, comments=True)


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert {page.name for page in PAGES[1:]} - listed == set()


@each_page
def test_every_source_file_that_is_named_exists(page):
    names = re.findall(
        r"(?<![\w/.$-])((?:[a-z_]+/)+\w+\.(?:py|cuh?|ya?ml|sbatch))\b", page.read_text()
    )
    real = [name for name in names if NEW_TARGET not in name and "NAME" not in name]
    assert [n for n in real if not ((ROOT / n).exists() or (PACKAGE / n).exists())] == []


@each_page
def test_every_command_line_is_accepted(page, monkeypatch):
    for arguments in commands(page):
        module = importlib.import_module(f"kimi_k3_vl.cli.{arguments[0].replace('-', '_')}")
        monkeypatch.setattr(module, "run", lambda args: 0)
        assert main(arguments) == 0, arguments


def test_the_manual_has_command_lines_for_the_main_commands():
    shown = {arguments[0] for page in PAGES for arguments in commands(page)}
    assert {"serve", "generate", "explain", "build", "check", "bench", "eval"} <= shown


def test_every_file_of_options_that_is_shown_loads(tmp_path):
    shown = [text for page in PAGES for text in blocks(page, "yaml") if "version:" not in text]
    assert shown
    for text in shown:
        (tmp_path / "options.yaml").write_text(text)
        assert Options.load(tmp_path / "options.yaml") != Options()


def test_the_variables_that_are_documented_are_those_that_the_code_reads():
    def variables(paths):
        return {name for path in paths for name in re.findall(r"KIMI_K3_\w+", path.read_text())}

    documented, read = variables(PAGES), variables(PACKAGE.rglob("*.py"))
    assert read - documented == set()
    assert documented - read - variables((ROOT / "tests").rglob("*.py")) == set()
