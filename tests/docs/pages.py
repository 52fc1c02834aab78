"""The manual's pages, and the Python samples on them."""

import ast
import inspect
import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {
    path.name: path.read_text("utf-8")
    for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Sample:
    page: str
    line: int
    source: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    async def run(self, names):
        """Run it with `names` as its globals. A traceback gives the page's line numbers."""
        source = "\n" * (self.line - 1) + self.source
        code = compile(source, self.page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(running := eval(code, names)):
            await running


SAMPLES = [
    Sample(page, text.count("\n", 0, fence.start(2)) + 1, fence[2])
    for page, text in PAGES.items()
    for fence in FENCE.finditer(text)
    if fence[1] == "python"
]


def find(page, words):
    """The one sample of `page` that has `words` in it."""
    found = [sample for sample in SAMPLES if sample.page == page and words in sample.source]
    assert len(found) == 1, f"{page} has {len(found)} samples with {words!r}"
    return found[0]
