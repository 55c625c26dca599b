"""Runs the code in the docs and the examples. CONTRIBUTING.md has the conventions."""

import json
import re

import pytest
from support import ROOT, run_code, run_python

import faketools

BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.M | re.S)
TEST_FILE = re.compile(r"# (test_\w+\.py|conftest\.py)\n")
ALL_PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
PAGES = [page for page in ALL_PAGES if "```python" in page.read_text()]
EXAMPLES = sorted(ROOT.glob("examples/**/*.py"))
SCRIPTS = [
    path
    for path in EXAMPLES
    if not path.name.startswith("test_") and '"__main__"' in path.read_text()
]
SLOW = {
    "colocated_loader.py",
    "test_colocated_loader.py",
    "hosts.md",
    "llama_on_a_pod.py",
    "test_transformer.py",
    "transformer.py",
}

RUN_BLOCKS = """
import contextlib, io, json, pathlib, sys, traceback
namespace, outcomes = {"__name__": "__main__"}, []
for path in sys.argv[1:]:
    printed, error = io.StringIO(), None
    with contextlib.redirect_stdout(printed):
        try:
            exec(compile(pathlib.Path(path).read_text(), path, "exec"), namespace)
        except Exception as raised:
            error = traceback.format_exc()
            notes = getattr(raised, "__notes__", [])
            print(f"{type(raised).__name__}: {raised}", *notes, sep="\\n")
    outcomes.append([printed.getvalue(), error])
pathlib.Path("outcomes.json").write_text(json.dumps(outcomes))
"""


def matches(shown, printed):
    """`...` in the docs stands for any text, and spacing is not compared."""
    pieces = (re.escape("".join(piece.split())) for piece in shown.split("..."))
    return re.fullmatch(".*".join(pieces), "".join(printed.split())) is not None


def test_shown_output_must_match():
    assert matches("a ... d\n", "a b\nc d")
    assert not matches("a ... d\n", "a b c e")


def cases(paths):
    def marks(path):
        return [pytest.mark.slow] if path.name in SLOW else []

    return [pytest.param(path, id=path.name, marks=marks(path)) for path in paths]


@pytest.mark.parametrize("page", cases(PAGES))
def test_page(page, tmp_path):
    blocks = {}
    for code, shown in BLOCK.findall(page.read_text()):
        named = TEST_FILE.match(code)
        name = named[1] if named else f"example_{len(blocks) + 1}.py"
        assert not (tmp_path / name).exists(), f"two blocks are called {name}"
        (tmp_path / name).write_text(code)
        if not named:
            blocks[name] = code, shown

    run_code(RUN_BLOCKS, *blocks, cwd=tmp_path)
    outcomes = json.loads((tmp_path / "outcomes.json").read_text())
    for (code, shown), (printed, error) in zip(blocks.values(), outcomes, strict=True):
        if error:
            last_line = re.findall(r"^(\w+): ", printed, re.M)
            assert any(f"{name}:" in shown for name in last_line), f"{code}\n{error}"
        if shown:
            assert matches(shown, printed), f"{code}\nprinted:\n{printed}"
    if any(tmp_path.glob("test_*.py")):
        run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", cwd=tmp_path)


@pytest.mark.parametrize("script", cases(SCRIPTS))
def test_example_script(script):
    assert run_python(script).stdout


@pytest.mark.parametrize(
    "suite",
    cases(path for path in EXAMPLES if path.name.startswith("test_")),
)
def test_example_suite(suite):
    # No configuration file: a user's project does not have this one's.
    options = "-q", "-p", "no:cacheprovider", "-c", "/dev/null", "--rootdir", "."
    result = run_python("-m", "pytest", *options, suite.name, cwd=suite.parent)
    assert " passed" in result.stdout


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def test_links_lead_somewhere():
    links = [
        (page, *link.partition("#")[::2])
        for page in ALL_PAGES
        for link in re.findall(r"\]\((?!https:)(\S+?)\)", prose(page))
    ]
    assert len(links) > len(ALL_PAGES)
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name} links to {path}"
        assert not anchor or anchor in anchors(target), f"{page.name}: #{anchor}"


def test_the_reference_has_each_public_name_once():
    text = (ROOT / "docs/reference.md").read_text()
    assert (
        sorted(re.findall(r"^::: faketools\.(\w+)$", text, re.M)) == faketools.__all__
    )
