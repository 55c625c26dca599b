"""The pytest plugin: markers and options for the fakes, and a check after each test.

pytest loads it in every project where faketools is installed. So it defines no
fixtures, and imports JAX only for a run or a test that asks for a fake.
"""

import contextlib
import functools
import operator
import unittest
import warnings
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from faketools._replace_chex import chex_is_replaced, replace_chex
from faketools._runners import leak_checks
from faketools._runners.run_wide_fakes import (
    DEVICE_FAKES,
    FAKES,
    KEYWORDS,
    OPTIONS,
    REPLACE_CHEX_HELP,
    RunFakes,
    Value,
    check_keywords,
    dashed,
    fake_named,
    keywords_taken,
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
    for name, option in FAKES.items():
        group.addoption(dashed(name), **option.argparse_settings)
    for name, option in OPTIONS.items():
        default = None if option.types else False
        parser.addini(_setting(name), option.help, _ini_type(option.types), default)
    group.addoption("--replace-chex", action="store_true", help=REPLACE_CHEX_HELP)
    parser.addini("replace_chex", REPLACE_CHEX_HELP, type="bool", default=False)


def _setting(name: str) -> str:
    """A word such as `compiler` alone could be the name of another plugin's setting."""
    return f"faketools_{name}" if name in KEYWORDS else name


def _ini_type(types: tuple[type[Value], ...]) -> Any:
    """pytest 9 checks the type of a value in TOML. From 9.2 it takes a union."""
    if not types:
        return "bool"
    if pytest.version_tuple >= (9, 2):
        return functools.reduce(operator.or_, types)
    is_checked = pytest.version_tuple >= (9,) and types[0] is not str
    return types[0].__name__ if is_checked else "string"


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> None:
    # A project may have a `--compiler` of its own. So a keyword becomes an option only
    # if it is given, and with a fake that takes it.
    taken = keywords_taken(_choice(early_config, early_config.known_args_namespace))
    for name in taken:
        if any(each.partition("=")[0] == dashed(name) for each in args):
            parser.getgroup("faketools").addoption(dashed(name), dest=_setting(name))
    options = parser.parse_known_args(args) if taken else None
    _obey_options(early_config, options or early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    for name, option in FAKES.items():
        usage = f"{name}({option.metavar.lower()})" if option.types else name
        config.addinivalue_line("markers", f"{usage}: {option.text} (faketools).")
    # Again, for a plugin that a conftest.py loaded or whose options one has set.
    _obey_options(config, config.option)


@contextlib.contextmanager
def _as_usage_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError) as error:
        raise pytest.UsageError(str(error)) from None


@_as_usage_errors()
def _obey_options(config: pytest.Config, options: object) -> None:
    if _RUN not in config.stash:
        config.stash[_FAILED_STARTS] = []
        config.stash[_RUN] = RunFakes(on_failure=config.stash[_FAILED_STARTS].append)
        config.add_cleanup(config.stash[_RUN].stop)
    if getattr(options, "replace_chex", False) or _ini(config, "replace_chex"):
        replace_chex()
    config.stash[_RUN].choose(_choice(config, options))


@_as_usage_errors()
def _choice(config: pytest.Config, options: object) -> dict[str, Value]:
    """Returns the value of each option that is given, or else of its ini setting."""
    given = {
        name: value
        for name in OPTIONS
        if (value := getattr(options, _setting(name), None)) not in (None, False)
    }
    # Devices that the command line asks for take the place of any in the ini file.
    overridden = DEVICE_FAKES if given.keys() & DEVICE_FAKES else ()
    choice: dict[str, Value] = {}
    for name, option in OPTIONS.items():
        if name in (*given, *overridden):
            source, value = dashed(name), given.get(name)
        else:
            source, value = _setting(name), _ini(config, _setting(name))
        if value is not None:
            choice[name] = option.read(source, value) if option.types else bool(value)
    if not overridden:  # Otherwise the ini file's keywords were for its own devices.
        check_keywords(choice, _setting)
    return choice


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
    marks = _closest_markers(item)
    fakes = []
    for name, option in FAKES.items():
        if (mark := marks.get(name)) is None:
            continue
        is_covered = option.yields_to in marks or run.is_on(option.yields_to)
        if is_covered and not (mark.args or mark.kwargs):
            continue
        try:
            fakes.append(fake_named(name)(*mark.args, **mark.kwargs))
        except (TypeError, ValueError) as error:
            problem = f"@pytest.mark.{name} has wrong arguments: {error}"
            raise pytest.fail.Exception(problem, pytrace=False) from None
    return fakes


def _closest_markers(item: pytest.Item) -> dict[str, pytest.Mark]:
    """Returns the closest marker of each fake, but of only one that has devices."""
    closest: dict[str, pytest.Mark] = {}
    for place in _markers_by_place(item):
        has_devices = bool(closest.keys() & DEVICE_FAKES)
        for mark in place:
            if mark.name in FAKES and not (has_devices and mark.name in DEVICE_FAKES):
                closest.setdefault(mark.name, mark)
        if len(rivals := sorted(closest.keys() & DEVICE_FAKES)) > 1:
            pytest.fail(
                f"The markers {' and '.join(rivals)} each provide JAX's "
                "devices. Choose one of them.",
                pytrace=False,
            )
    return closest


def _markers_by_place(item: pytest.Item) -> Iterator[list[pytest.Mark]]:
    """Yields the markers of each place that can have some, the closest first.

    pytest keeps those of a `pytest.param` behind the function's, and those of a class
    behind its bases', so its `get_closest_marker` gives the farthest of these.
    """
    if callspec := getattr(item, "callspec", None):
        yield list(callspec.marks)
    for node in reversed(item.listchain()):
        for cls in node.obj.__mro__ if isinstance(node, pytest.Class) else ():
            own = vars(cls).get("pytestmark", [])
            listed = own if isinstance(own, list) else [own]
            yield [x.mark if isinstance(x, pytest.MarkDecorator) else x for x in listed]
        yield node.own_markers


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
