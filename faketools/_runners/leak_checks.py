"""Keeps one test from affecting the next, for `TestCase` and the pytest plugin.

It acts only on the parts of faketools that are loaded, and so never imports JAX.
"""

from collections.abc import Collection

from faketools._runners.run_wide_fakes import OF_A_WHOLE_RUN
from faketools._util import between_tests
from faketools._util.lifecycle import Activation, running_fakes


def reset_trace_counters() -> None:
    for reset in between_tests.resets:
        reset()


def collect_chexify_failures() -> None:
    __tracebackhide__ = True
    for check in between_tests.late_checks:
        check()


def has_variants(test: object) -> bool:
    return any(detect(test) for detect in between_tests.variant_detectors)


def stop_fakes(leaked: Collection[Activation], culprit: str) -> str:
    """Stops fakes, newest first. Returns the report, or "" if none was running."""
    left = [
        each
        for each in running_fakes()
        if each in leaked and each.fake not in OF_A_WHOLE_RUN
    ]
    for activation in reversed(left):
        activation.stop()
    if not left:
        return ""
    count = "a fake" if len(left) == 1 else f"{len(left)} fakes"
    return "\n".join(
        [
            f"{culprit} left {count} running, which faketools has now stopped:",
            *(f"  {each.fake}  started at {each.started_at}" for each in left),
            "Use a `with` block, or follow each start() with a stop().",
        ]
    )


def finish_test(not_its_own: Collection[Activation]) -> None:
    """Stops every other fake, and fails on those and on chexify's failures."""
    __tracebackhide__ = True
    try:
        collect_chexify_failures()
    finally:
        leaked = [each for each in running_fakes() if each not in not_its_own]
        if report := stop_fakes(leaked, "The test"):
            raise AssertionError(report)
