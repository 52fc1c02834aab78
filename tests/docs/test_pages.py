"""The manual hangs together: no page is unlisted, no link is broken, no example is left unrun."""

import re

import pytest

from .pages import FENCE, PAGES, ROOT

LINK = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")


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


def test_every_example_is_named_by_a_test_that_runs_examples():
    sources = [path.read_text("utf-8") for path in ROOT.glob("tests/**/test_*.py")]
    tests = "".join(source for source in sources if re.search(r"\bEXAMPLES?\b", source))
    examples = [path.name for path in (ROOT / "examples").iterdir() if path.is_file()]
    assert examples
    assert not [name for name in examples if f'"{name}"' not in tests]
