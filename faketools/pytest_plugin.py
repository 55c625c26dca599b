"""The pytest plugin: markers and options for the fakes, and a check after each test.

pytest loads it in every project where faketools is installed. So it defines no
fixtures, and imports JAX only for a run or a test that asks for a fake.
"""

import contextlib
import functools
import sys
import warnings
from collections.abc import Generator
from typing import Any

import pytest

from faketools._runners import leak_checks
from faketools._runners.run_wide_fakes import (
    HELP,
    Choice,
    RunFakes,
    device_count,
    fake_named,
)

__tracebackhide__ = True

_Wrapper = Generator[None, Any, Any]


class _Test:
    """The span of one test: from its first function-scoped fixture to the last."""

    def __init__(self, item: pytest.Item, fakes: list[Any]) -> None:
        self._item, self._fakes = item, fakes
        self._begun = False
        self._ending = contextlib.ExitStack()
        self.not_its_own: list[Any] = []

    def begin(self) -> None:
        if self._begun:
            return
        self._begun = True
        leak_checks.reset_trace_counters()
        # Finalizers run in reverse, so this one follows the test's fixtures and comes
        # before those of wider scopes. But --pdb puts tearDown off until after it.
        if not (self._item.config.getoption("usepdb", 0) and _test_case(self._item)):
            self._item.addfinalizer(self.end)
        for fake in self._fakes:
            self._ending.enter_context(fake)
        self.not_its_own += leak_checks.running_fakes()
        self._ending.callback(leak_checks.finish_test, self.not_its_own)

    def end(self) -> None:
        self._ending.close()


def _test_case(item: pytest.Item) -> Any:
    """Returns the `unittest.TestCase` that `item` runs, or None."""
    instance, unittest = getattr(item, "instance", None), sys.modules.get("unittest")
    return instance if unittest and isinstance(instance, unittest.TestCase) else None


_RUN = pytest.StashKey[RunFakes]()
_TEST = pytest.StashKey[_Test | None]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("faketools", "fakes for JAX")
    for name, text in HELP.items():
        option, text = f"--{name.replace('_', '-')}", f"For the whole run, {text}."
        if name == "fake_devices":
            group.addoption(option, metavar="N", help=text)
            # pytest 9 checks the type of a value in TOML, and knows this one.
            kind: Any = "int" if pytest.version_tuple >= (9,) else "string"
            parser.addini(name, text, type=kind, default=None)
        else:
            group.addoption(option, action="store_true", help=text)
            parser.addini(name, text, type="bool", default=False)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    _choose_fakes(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    for name, text in HELP.items():
        usage = f"{name}(n)" if name == "fake_devices" else name
        config.addinivalue_line("markers", f"{usage}: {text} (faketools).")
    # Again, for a plugin that a conftest.py loaded or whose options one has set.
    _choose_fakes(config, config.option)


def _choose_fakes(config: pytest.Config, options: object) -> None:
    values: dict[str, Any] = {}
    for name in HELP:
        given = getattr(options, name, None)
        try:
            values[name] = config.getini(name) if given in (None, False) else given
        except (TypeError, ValueError, pytest.UsageError) as error:
            raise pytest.UsageError(f"{name}: {error}") from None
    count = values.pop("fake_devices")
    from_ini = getattr(options, "fake_devices", None) is None
    source = "fake_devices" if from_ini else "--fake-devices"
    try:
        devices = None if count is None else device_count(source, count)
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None
    choice = Choice(devices, **values)
    if earlier := config.stash.get(_RUN, None):
        if earlier.choice == choice:
            return
        earlier.stop()
    config.stash[_RUN] = RunFakes(choice)
    config.add_cleanup(config.stash[_RUN].stop)


def pytest_report_header(config: pytest.Config) -> list[str]:
    choice = config.stash[_RUN].choice
    return [choice.header()] if choice.calls() else []


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> _Wrapper:
    report = yield
    try:
        leak_checks.collect_chexify_failures()
    except Exception as error:  # From an import, so no test is to blame.
        if not report.failed:
            report.outcome = "failed"
            report.longrepr = f"{type(error).__name__}: {error}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector: Any, name: str, obj: object) -> _Wrapper:
    items = yield
    if (
        items is None
        and collector.funcnamefilter(name)
        and leak_checks.has_variants(obj)
        and getattr(obj, "__test__", True)
    ):
        raise collector.CollectError(
            f"{name} has variants, but a decorator has made it an object that pytest "
            "would leave out. absl's `parameters` goes below @variants, in a class; "
            "any other decorator must return a function."
        )
    return items


def pytest_runtest_setup(item: pytest.Item) -> None:
    run = item.config.stash[_RUN]
    run.start_now()
    item.config.stash[_TEST] = _Test(item, _marked_fakes(item, run.choice))


def _marked_fakes(item: pytest.Item, choice: Choice) -> list[Any]:
    # lockstep is before fake_pmap, which takes pmap from it only if given arguments.
    names = "fake_devices", "fake_jit", "lockstep", "fake_pmap"
    marks = {name: mark for name in names if (mark := item.get_closest_marker(name))}
    in_lockstep = choice.lockstep or "lockstep" in marks
    fakes = []
    for name, mark in marks.items():
        if name == "fake_pmap" and in_lockstep and not (mark.args or mark.kwargs):
            continue
        try:
            fakes.append(fake_named(name)(*mark.args, **mark.kwargs))
        except (TypeError, ValueError) as error:
            problem = f"@pytest.mark.{name} has wrong arguments: {error}"
            raise pytest.fail.Exception(problem, pytrace=False) from None
    return fakes


@pytest.hookimpl(wrapper=True, specname="pytest_runtest_setup")
def pytest_runtest_setup_without_fixtures(item: pytest.Item) -> _Wrapper:
    item.config.stash[_TEST] = None
    result = yield
    if test := item.config.stash[_TEST]:
        test.begin()
    return result


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(request: pytest.FixtureRequest) -> _Wrapper:
    test = request.config.stash.get(_TEST, None)
    if request.scope == "function":
        if test:
            test.begin()
        return (yield)
    before = leak_checks.running_fakes()
    started: list[Any] = []
    if request.scope != "session":
        request.addfinalizer(functools.partial(_end_scope, request, started))
    try:
        return (yield)
    finally:
        started += (each for each in leak_checks.running_fakes() if each not in before)
        if test:
            test.not_its_own += started


def _end_scope(request: pytest.FixtureRequest, started: list[Any]) -> None:
    culprit = f"The set-up of a {request.scope} ({request.fixturename})"
    if report := leak_checks.stop_fakes(started, culprit):
        warnings.warn(pytest.PytestWarning(report), stacklevel=1)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> _Wrapper:
    if (test_case := _test_case(item)) is not None:
        # pytest drops what is raised here if unittest has recorded a skip.
        test_case.addCleanup(leak_checks.collect_chexify_failures)
    result = yield
    leak_checks.collect_chexify_failures()
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> _Wrapper:
    try:
        result = yield
    finally:
        if test := item.config.stash.get(_TEST, None):
            test.end()
    leak_checks.collect_chexify_failures()  # From the end of a wider scope.
    return result
