"""The pytest plugin: markers and options for the fakes, and a check after each test.

pytest loads it in every project where faketools is installed. So it defines no
fixtures, and imports JAX only for a run or a test that asks for a fake.
"""

import contextlib
import functools
import unittest
import warnings
from collections.abc import Generator

import pytest

from faketools._replace_chex import chex_is_replaced, replace_chex
from faketools._runners import leak_checks
from faketools._runners.run_wide_fakes import (
    DEVICE_FAKES,
    OPTIONS,
    REPLACE_CHEX_HELP,
    RunFakes,
    dashed,
    fake_named,
)
from faketools._util.lifecycle import Activation, Fake, running_fakes

__tracebackhide__ = True

_Wrapper = Generator[None, object, object]


class _Test:
    """The span of one test: from its first function-scoped fixture to the last."""

    def __init__(self, item: pytest.Item, fakes: list[Fake[object]]) -> None:
        self._item, self._fakes = item, fakes
        self._begun = False
        self._ending = contextlib.ExitStack()
        self.not_its_own: list[Activation] = []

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
        self.not_its_own += running_fakes()
        self._ending.callback(leak_checks.finish_test, self.not_its_own)

    def end(self) -> None:
        self._ending.close()


def _test_case(item: pytest.Item) -> unittest.TestCase | None:
    """Returns the `unittest.TestCase` that `item` runs, or None."""
    instance = getattr(item, "instance", None)
    return instance if isinstance(instance, unittest.TestCase) else None


_RUN = pytest.StashKey[RunFakes]()
_FAILED_STARTS = pytest.StashKey[list[str]]()
_TEST = pytest.StashKey[_Test | None]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("faketools", "fakes for JAX")
    for name, option in OPTIONS.items():
        if option.metavar:
            group.addoption(dashed(name), metavar=option.metavar, help=option.help)
            # pytest 9 checks the type of a value in TOML, and knows this one.
            if option.max_count and pytest.version_tuple >= (9,):
                parser.addini(name, option.help, type="int", default=None)
            else:
                parser.addini(name, option.help, type="string", default=None)
        else:
            group.addoption(dashed(name), action="store_true", help=option.help)
            parser.addini(name, option.help, type="bool", default=False)
    group.addoption("--replace-chex", action="store_true", help=REPLACE_CHEX_HELP)
    parser.addini("replace_chex", REPLACE_CHEX_HELP, type="bool", default=False)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    _obey_options(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    for name, option in OPTIONS.items():
        usage = f"{name}({option.metavar.lower()})" if option.metavar else name
        config.addinivalue_line("markers", f"{usage}: {option.text} (faketools).")
    # Again, for a plugin that a conftest.py loaded or whose options one has set.
    _obey_options(config, config.option)


def _obey_options(config: pytest.Config, options: object) -> None:
    if _RUN not in config.stash:
        config.stash[_FAILED_STARTS] = []
        config.stash[_RUN] = RunFakes(on_failure=config.stash[_FAILED_STARTS].append)
        config.add_cleanup(config.stash[_RUN].stop)
    given = {
        name: value
        for name in (*OPTIONS, "replace_chex")
        if (value := getattr(options, name, None)) not in (None, False)
    }
    # Devices that the command line asks for take the place of any in the ini file.
    overridden = DEVICE_FAKES if given.keys() & DEVICE_FAKES else ()
    choice: dict[str, int | str] = {}
    try:
        if given.get("replace_chex") or _ini(config, "replace_chex"):
            replace_chex()
        for name, option in OPTIONS.items():
            value = (
                given.get(name) if name in (*given, *overridden) else _ini(config, name)
            )
            if not option.metavar:
                choice[name] = bool(value)
            elif value is not None:
                choice[name] = option.read(
                    dashed(name) if name in given else name, value
                )
        config.stash[_RUN].choose(choice)
    except (ValueError, RuntimeError) as error:
        raise pytest.UsageError(str(error)) from None


def _ini(config: pytest.Config, name: str) -> object:
    try:
        return config.getini(name)
    except (TypeError, ValueError, pytest.UsageError) as error:
        raise pytest.UsageError(f"{name}: {error}") from None


def pytest_report_header(config: pytest.Config) -> list[str]:
    lines = ["faketools: replaces chex"] if chex_is_replaced() else []
    return list(filter(None, [config.stash[_RUN].header(), *lines]))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, object]:
    report = yield
    problems = list(collector.config.stash[_FAILED_STARTS])
    try:
        leak_checks.collect_chexify_failures()
    except Exception as error:  # From an import, so no test is to blame.
        problems.append(f"{type(error).__name__}: {error}")
    if problems and not report.failed:
        report.outcome, report.longrepr = "failed", problems[0]
    return report


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(
    collector: pytest.Module | pytest.Class, name: str, obj: object
) -> _Wrapper:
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
    item.config.stash[_TEST] = _Test(item, _marked_fakes(item, run))


def _marked_fakes(item: pytest.Item, run: RunFakes) -> list[Fake[object]]:
    # lockstep is before fake_pmap, which takes pmap from it only if given arguments.
    names = sorted(OPTIONS, key=lambda name: name == "fake_pmap")
    unused = set(DEVICE_FAKES) - {_closest_device_marker(item)}
    marks = {
        name: mark
        for name in names
        if name not in unused and (mark := item.get_closest_marker(name))
    }
    in_lockstep = run.is_on("lockstep") or "lockstep" in marks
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


def _closest_device_marker(item: pytest.Item) -> str | None:
    for node in reversed(item.listchain()):
        names = {mark.name for mark in node.own_markers}.intersection(DEVICE_FAKES)
        if len(names) > 1:
            pytest.fail(
                f"The markers {' and '.join(sorted(names))} each provide JAX's "
                "devices. Choose one of them.",
                pytrace=False,
            )
        if names:
            return names.pop()
    return None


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
    before = running_fakes()
    started: list[Activation] = []
    if request.scope != "session":
        request.addfinalizer(functools.partial(_end_scope, request, started))
    try:
        return (yield)
    finally:
        started += (each for each in running_fakes() if each not in before)
        if test:
            test.not_its_own += started


def _end_scope(request: pytest.FixtureRequest, started: list[Activation]) -> None:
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
