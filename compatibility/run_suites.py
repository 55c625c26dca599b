"""Runs the tests that rlax, mctx and distrax ship, with faketools as their chex.

Whatever does not pass is run again under chex. The run fails if chex passes such a
test, or finds one that faketools does not.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent


class Selection(NamedTuple):
    """How many tests of each file run (0 means all), and which files (none: all)."""

    per_file: int
    files: tuple[str, ...] = ()


FULL = {"rlax": Selection(0), "mctx": Selection(0), "distrax": Selection(10)}
QUICK = {
    "rlax": Selection(5, ("base", "multistep", "pop_art", "value_learning")),
    "mctx": Selection(1, ("mctx", "qtransforms")),
    "distrax": Selection(3, ("chain", "jittable", "normal")),
}
# Broken tests that chex drops and faketools fails. docs/chex.md explains them.
SUITE_BUGS = re.compile(
    r"_src/distributions/(mvn_diag|normal|uniform)_test\.py::\w+::"
    r"test_sample_and_log_prob[0-4]"
)


class Result(NamedTuple):
    collected: list[str]
    outcomes: dict[str, str]


class Verdict(NamedTuple):
    passed: list[str]
    same_under_chex: list[str]
    suite_bugs: list[str]
    regressions: list[str]


def run(
    suite: str, library: str, selection: Selection, only: list[str] | None = None
) -> Result:
    """Runs `suite` in a fresh process, with `library` imported as chex."""
    spec = importlib.util.find_spec(suite)
    if spec is None or spec.origin is None:
        sys.exit(f"{suite} is not installed. Use scripts/chex-suites.")
    root = Path(spec.origin).parent
    paths = [str(next(root.rglob(f"{name}_test.py"))) for name in selection.files]
    xla_flags = ["--xla_backend_optimization_level=0"]
    plugins = ["-p", "suite_plugin", "-p", "no:cacheprovider"]
    if library == "chex":
        # So that it runs its pmap variants, as faketools does on one device.
        xla_flags.append("--xla_force_host_platform_device_count=4")
    else:
        plugins += ["-p", "faketools.pytest_plugin", "--replace-chex"]
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "run.json")
        request = {"per_file": selection.per_file, "only": only}
        exchange.write_text(json.dumps(request))
        environment = {
            "CHEX_SUITE_RUN": str(exchange),
            "JAX_PLATFORMS": "cpu",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTHONPATH": str(HERE),
            "XLA_FLAGS": " ".join(xla_flags),
        }
        options = ["-c", os.devnull, "--rootdir=.", "--confcutdir=.", "--assert=plain"]
        options += ["-q", "--disable-warnings", "--continue-on-collection-errors"]
        options += ["--tb=no", "-rN"] if library == "chex" else ["--tb=short"]
        process = subprocess.run(
            [
                sys.executable,
                "-P",
                "-m",
                "pytest",
                *plugins,
                *options,
                *(paths or ["."]),
            ],
            cwd=root,  # mctx opens its data by a relative path.
            env=os.environ | environment,
            check=False,
        )
        answer = json.loads(exchange.read_text())
    # 0, 1 and 5: all passed, some failed, and none was selected.
    if process.returncode not in (0, 1, 5) or "outcomes" not in answer:
        sys.exit(f"{suite} under {library}: pytest exited with {process.returncode}.")
    return Result(**answer)


def compare(ours: Result, theirs: Result | None) -> Verdict:
    """`theirs` is chex's result on the tests that faketools did not pass."""
    passed = [name for name, outcome in ours.outcomes.items() if outcome == "passed"]
    if theirs is None:
        return Verdict(passed, [], [], [])
    others = {n: outcome for n, outcome in ours.outcomes.items() if outcome != "passed"}
    same = [name for name in others if theirs.outcomes.get(name) == others[name]]
    missing = set(theirs.collected).difference(ours.collected)
    bugs = [n for n in others if SUITE_BUGS.fullmatch(n) and n not in theirs.collected]
    worse = missing.union(others).difference(same, bugs)
    return Verdict(passed, same, bugs, sorted(worse))


def check(suite: str, quick: bool) -> Verdict:
    print(f"== {suite} under faketools", flush=True)
    selection = (QUICK if quick else FULL)[suite]
    ours = run(suite, "faketools", selection)
    others = [name for name, outcome in ours.outcomes.items() if outcome != "passed"]
    if quick and not others:
        return compare(ours, None)
    print(f"== {suite} under chex: the {len(others)} that did not pass", flush=True)
    return compare(ours, run(suite, "chex", selection, only=others))


def main() -> None:
    parser = argparse.ArgumentParser("scripts/chex-suites", description=__doc__)
    parser.add_argument("suites", nargs="*", help=", ".join(FULL))
    parser.add_argument(
        "--quick", action="store_true", help="a few tests of a few files"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - FULL.keys():
        parser.error(f"unknown suites: {', '.join(sorted(unknown))}")

    rows, problems = [], []
    for suite in arguments.suites or FULL:
        start = time.monotonic()
        verdict = check(suite, arguments.quick)
        counts = " | ".join(str(len(names)) for names in verdict)
        name = f"{suite} {importlib.metadata.version(suite)}"
        rows.append(f"| {name} | {counts} | {time.monotonic() - start:.0f} |")
        problems += [f"worse than chex: {suite}/{test}" for test in verdict.regressions]
        if not verdict.passed:
            problems.append(f"no test of {suite} passed")

    print(f"\nJAX {importlib.metadata.version('jax')}\n")
    print("| Suite | Passed | Same under chex | Suite's bugs | Worse | Seconds |")
    print("| --- | --- | --- | --- | --- | --- |", *rows, sep="\n")
    if problems:
        sys.exit("\n".join(["", *problems]))


if __name__ == "__main__":
    main()
