"""The verdict of scripts/chex-suites."""

import runpy

from support import ROOT

script = runpy.run_path(str(ROOT / "compatibility" / "run_suites.py"))
Result, compare = script["Result"], script["compare"]


def test_only_what_chex_also_fails_or_skips_is_excused():
    ours = {"a": "passed"} | dict.fromkeys("bdf", "failed")
    ours |= dict.fromkeys("ce", "skipped")
    theirs = {"b": "failed"} | dict.fromkeys("de", "passed")
    theirs |= dict.fromkeys("cf", "skipped")
    verdict = compare(Result([*ours], ours), Result([*ours, "vanished"], theirs))
    assert verdict == (["a"], ["b", "c"], [], ["d", "e", "f", "vanished"])


def test_a_listed_bug_is_excused_only_while_chex_drops_the_test():
    name = "_src/distributions/mvn_diag_test.py::Test::test_sample_and_log_prob4"
    ours = Result([name], {name: "failed"})
    assert compare(ours, Result([], {})) == ([], [], [name], [])
    assert compare(ours, Result([name], {name: "passed"})) == ([], [], [], [name])
