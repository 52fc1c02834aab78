"""The manual hangs together: no page is unlisted, no link is broken, no example is left unrun."""

import re
import tomllib

import pytest

from .pages import FENCE, PAGES, ROOT

LINK = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")
PATH = re.compile(r"(?<![\w/.:-])(?!\.venv|build/)\.?\w+/(?:[\w/]*\w\.\w+|[\w/]*/|)(?![\w.])")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", PAGES[page]), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readmes_table_lists_every_page():
    table = "".join(re.findall(r"^\|.*", PAGES["README.md"], re.MULTILINE))
    assert {*re.findall(r"\((?:docs/)?([\w-]+\.md)\)", table), "README.md"} == PAGES.keys()


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    directory = ROOT if page in ("README.md", "CONTRIBUTING.md") else ROOT / "docs"
    for path, anchor in LINK.findall(FENCE.sub("", PAGES[page])):
        target = directory / (path or page)
        assert target.exists()
        assert not anchor or anchor in anchors(target.name)


@pytest.mark.parametrize("page", PAGES)
def test_the_paths_that_a_page_names_exist(page):
    """A path starts at the root of the repository, or at the package."""
    quoted = " ".join(re.findall(r"`+([^`]+)`+", PAGES[page]))
    paths = PATH.findall(quoted)
    assert paths or page not in ("CONTRIBUTING.md", "architecture.md")
    assert not [p for p in paths if not (ROOT / p).exists() and not (ROOT / "aiompi" / p).exists()]


def test_every_example_is_named_by_a_test_that_runs_examples():
    sources = [path.read_text("utf-8") for path in ROOT.glob("tests/**/test_*.py")]
    tests = "".join(source for source in sources if re.search(r"\bEXAMPLES?\b", source))
    examples = [path.name for path in (ROOT / "examples").iterdir() if path.is_file()]
    assert examples
    assert not [name for name in examples if f'"{name}"' not in tests]


def test_the_picture_of_the_layers_has_those_that_are_enforced():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    layers = next(each["layers"] for each in contracts["contracts"] if each["type"] == "layers")
    assert re.findall(r"\w+", " ".join(labels("layers.svg"))) == re.findall(
        r"\w+", " ".join(layers)
    )


def test_the_picture_of_a_message_names_files_that_exist():
    paths = labels("message.svg")
    assert paths
    assert not [path for path in paths if not (ROOT / "aiompi" / path).exists()]


def labels(picture):
    return re.findall(r'class="code">(.*?)<', (ROOT / "docs" / picture).read_text("utf-8"))
