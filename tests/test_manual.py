"""The code, links and commands in README.md and docs/ work, and the generated pages are current."""

import re
import shlex
from pathlib import Path

import pytest

import alignment
import reward
from alignment.cli import COMMANDS, load_options_class
from alignment.config.parser import parse_command
from scripts.generate_reference import RENDERERS

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/**/*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text("utf-8"))


def find_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def find_command_lines(page):
    """Return the arguments of each `personal-align` line in the page's shell blocks."""
    command_lines = []
    for block in find_code_blocks(page, "sh"):
        for line in block.replace("\\\n", "").splitlines():
            if line.startswith("personal-align"):
                command_lines.append(shlex.split(line, comments=True)[1:])
    return command_lines


def test_the_readme_python_example_runs():
    namespace = {}
    for block in find_code_blocks(README, "python"):
        exec(block, namespace)
    best = namespace["best"]
    assert best["reward"] == max(candidate["reward"] for candidate in best["candidates"])


def test_the_custom_judge_example_runs():
    [block] = find_code_blocks(ROOT / "docs" / "judges.md", "python")
    namespace = {}
    exec(block, namespace)
    assert namespace["rewards"] == [pytest.approx(1.0 / 1.3), pytest.approx(0.3 / 1.3), None]
    assert namespace["reward"].counts["failed: a criterion has no pattern"] == 1


@pytest.mark.parametrize("file_name", RENDERERS)
def test_generated_page_is_current(file_name):
    committed_lines = (ROOT / "docs" / file_name).read_text("utf-8").splitlines()
    assert committed_lines == RENDERERS[file_name]().splitlines(), "run `make docs`"


@pytest.mark.parametrize("package", [alignment, reward], ids=lambda package: package.__name__)
def test_the_api_reference_has_every_export(package):
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    for name in package.__all__:
        assert f"### `{package.__name__}.{name}`" in reference


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_documented_source_path_exists(page):
    pattern = r"`((?:alignment|ds_configs|recipes|reward|scripts|tests)/(?:[\w./]*(?:/|\.\w+))?)`"
    for path in re.findall(pattern, page.read_text("utf-8")):
        assert (ROOT / path).exists(), path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", page.read_text("utf-8")):
        target, _, anchor = link.partition("#")
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            assert anchor in find_anchors(path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_documented_command_parses(page):
    for command, *flags in find_command_lines(page):
        assert command in COMMANDS
        if command == "forget" or {"--help", "--help_all"} & set(flags):
            continue
        assert parse_command(command, load_options_class(command), flags).command == command
