"""The pytest plugin of one run: it picks tests and records outcomes.

`run_suites.py` describes the run in a JSON file, and reads the result from it.
"""

import collections
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

import pytest

_FILE = Path(os.environ["CHEX_SUITE_RUN"])
_run = json.loads(_FILE.read_text())
_collected: list[str] = []
_outcomes: dict[str, str] = {}


def _name(node_id: str) -> str:
    """chex puts the addresses of parameters into the names of tests."""
    return re.sub(r" at 0x[0-9a-f]+", "", node_id)


def _sample(items: list[pytest.Item], per_file: int) -> list[pytest.Item]:
    """Picks by a hash of the name, so every run gets the same tests."""
    files = collections.defaultdict(list)
    for item in items:
        files[item.path].append(item)

    def rank(item: pytest.Item) -> bytes:
        return hashlib.sha256(_name(item.nodeid).encode()).digest()

    picked = {i for each in files.values() for i in sorted(each, key=rank)[:per_file]}
    return [item for item in items if item in picked]


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    _collected.extend(_name(item.nodeid) for item in items)
    if _run["only"] is not None:
        wanted = set(_run["only"])
        items[:] = [item for item in items if _name(item.nodeid) in wanted]
    elif _run["per_file"]:
        items[:] = _sample(items, _run["per_file"])


@pytest.fixture(scope="module", autouse=True)
def as_in_a_process_of_its_own() -> Iterator[None]:
    """Some files turn on float64 for good, and compiled code fills the memory."""
    import jax

    yield
    jax.config.update("jax_enable_x64", False)
    if not _run["per_file"] or _run["per_file"] > 5:
        jax.clear_caches()


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        _outcomes[report.nodeid] = "failed"


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    name = _name(report.nodeid)
    if _outcomes.get(name) != "failed" and (report.when == "call" or not report.passed):
        _outcomes[name] = report.outcome


def pytest_sessionfinish() -> None:
    _FILE.write_text(json.dumps({"collected": _collected, "outcomes": _outcomes}))
