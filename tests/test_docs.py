"""The Python examples in the docs run, with the tiny models in place of the real ones."""

import pkgutil
import re

import pytest

from tests.support.conformance import LLAMA, QWEN
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = re.findall(
    r"```python\n(.*?)```", "".join((ROOT / "docs" / f).read_text() for f in ("python.md", "rl.md")), re.S
)


@pytest.mark.slow
@pytest.mark.parametrize("code", EXAMPLES, ids=range(len(EXAMPLES)))
def test_example_runs(code, capsys):
    for size, folder in (("360M", LLAMA), ("135M", QWEN)):
        code = code.replace(f"HuggingFaceTB/SmolLM2-{size}-Instruct", folder)
    exec(code, {"__name__": "example"})
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], anchor


def test_every_hazard_has_a_test():
    rows = re.findall(r"^\| (\d+) \|.*\| (`.*`) \|$", (ROOT / "tests" / "README.md").read_text(), re.M)
    assert [int(number) for number, _ in rows] == list(range(1, 36))
    for file, name in (named.strip("`").split("::") for _, tests in rows for named in tests.split(", ")):
        folder, _, stem = file.rpartition("/")
        source = (ROOT / "tests" / folder / f"test_{stem}.py").read_text()
        assert re.search(rf"^(def test_)?{name}[_( ]", source, re.M), f"{file}::{name}"


def test_the_walk_through_names_code_that_exists():
    page = (ROOT / "docs" / "request.md").read_text()
    assert all((ROOT / "specjax" / path).is_file() for path in re.findall(r"`([\w/]+\.py)`", page))
    steps = re.findall(r"^\| \d+ \| `(.+?)` \| `(.+?)` \|", page, re.M)
    assert len(steps) > 20
    for path, name in steps:
        assert pkgutil.resolve_name(f"specjax.{path.removesuffix('.py').replace('/', '.')}:{name}")
