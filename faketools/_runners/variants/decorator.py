"""`variants`: one test, run once for each way to execute a function.

The decorator cannot know which framework will find the test, so what it returns
suits them all, and runs every variant in turn if none of them splits it up.
"""

import collections
import contextlib
import functools
import inspect
import itertools
import re
import sys
import types
import unittest
from collections.abc import Callable, Coroutine, Iterable, Iterator
from typing import Any

from faketools._runners.variants.modes import (
    ChexVariantType as ChexVariantType,
    Variant,
)
from faketools._util import between_tests
from faketools._util.arguments import check_booleans
from faketools._util.signatures import signature_of

_Test = Callable[..., Any]
_PREFIX = unittest.TestLoader.testMethodPrefix
# A name must be the same in every process, or xdist and sharding lose track of it.
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def variants(
    test_method: object = None,
    with_jit: bool = False,
    without_jit: bool = False,
    with_device: bool = False,
    without_device: bool = False,
    with_pmap: bool = False,
) -> Any:
    """Runs a test once for each chosen variant, under absl, unittest or pytest.

    The test wraps the function that it checks in `self.variant`, or in its argument
    `variant`. docs/pytest.md lists the options that this takes.

    Args:
        test_method: The test. Leave it out to get a decorator.
        with_jit: The function is jitted.
        without_jit: It is called as it is.
        with_device: Its arguments are put on a device first.
        without_device: Its arguments are fetched to the host first.
        with_pmap: It runs on several replicas, even on a machine with one device.

    Returns:
        The test with its variants, or a decorator.

    Raises:
        TypeError: What is decorated is not a test function, or is a generator.
        ValueError: No variant is chosen. This comes when the test is loaded or run.

    Example:
        >>> @faketools.variants(with_jit=True, without_jit=True)
        ... def test_double(variant):
        ...     print(variant, variant(lambda x: 2 * x)(3))
        >>> test_double()
        with_jit 6
        without_jit 6
    """
    arguments = {
        "with_jit": with_jit,
        "without_jit": without_jit,
        "with_device": with_device,
        "without_device": without_device,
        "with_pmap": with_pmap,
    }
    check_booleans("variants", **arguments)
    if test_method is None:
        return functools.partial(variants, **arguments)
    chosen = [ChexVariantType[name.upper()] for name, on in arguments.items() if on]
    return _VariedTest(test_method, chosen)


def all_variants(
    test_method: object = None,
    with_jit: bool = True,
    without_jit: bool = True,
    with_device: bool = True,
    without_device: bool = True,
    with_pmap: bool = True,
) -> Any:
    """`variants` with every variant on unless it is turned off.

    Args:
        test_method: The test. Leave it out to get a decorator.
        with_jit: The function is jitted.
        without_jit: It is called as it is.
        with_device: Its arguments are put on a device first.
        without_device: Its arguments are fetched to the host first.
        with_pmap: It runs on several replicas, even on a machine with one device.

    Returns:
        The test with its variants, or a decorator.

    Raises:
        TypeError: What is decorated is not a test function, or is a generator.

    Example:
        >>> @faketools.all_variants(with_pmap=False)
        ... def test_abs(variant):
        ...     assert variant(abs)(-1) == 1
        ...     print(variant)
        >>> test_abs()
        with_jit
        without_jit
        with_device
        without_device
    """
    return variants(
        test_method, with_jit, without_jit, with_device, without_device, with_pmap
    )


def has_variants(test: object) -> bool:
    """Whether `test` has variants, or is a decorator's object around one that has."""
    parts = test, *getattr(test, "__dict__", {}).values()
    return any(isinstance(part, _VariedTest) for part in parts)


between_tests.variant_detectors.append(has_variants)


class _FunctionLike:
    """Binds as a method, and to `inspect` is as async as the function that it wraps.

    Unlike an async function, it can act as soon as it is called.
    """

    def __getattr__(self, name: str) -> object:
        if name in ("__code__", "__defaults__", "__kwdefaults__", "__annotations__"):
            return getattr(vars(self).get("__wrapped__"), name)
        raise AttributeError(f"A test with variants has no attribute {name!r}.")

    def __get__(self: Any, instance: object, owner: type | None = None) -> _Test:
        return self if instance is None else types.MethodType(self, instance)


class _AsyncTest(_FunctionLike):
    __slots__ = ("_call",)

    def __init__(self, call: _Test) -> None:
        self._call = call

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._call(*args, **kwargs)


class _VariedTest(_FunctionLike):
    """A test with its variants.

    To absl's metaclass it is an iterable of tests. To pytest it is a function that
    is parametrized by `variant`. In any other `unittest.TestCase` it unrolls itself.
    """

    # In slots, which `functools.wraps` does not copy. The first two are named as in
    # absl's generators of tests, so a fake decorates both kinds in the same way.
    __slots__ = ("_mark", "_test_method", "testcases")
    testcases: list[Variant]
    _test_method: Any
    _mark: object

    def __init__(self, test: object, chosen: list[ChexVariantType]) -> None:
        outer: dict[str, object] = {}
        if isinstance(test, _VariedTest):
            chosen = [*(variant.type for variant in test.testcases), *chosen]
            test, outer = test._test_method, test._attributes()
        self._test_method = list(test) if isinstance(test, Iterator) else test
        self.testcases = [Variant(each) for each in dict.fromkeys(chosen)]
        first = _checked(self._cases())
        functools.update_wrapper(self, first, updated=())
        if first is test:
            vars(self).update(getattr(test, "__dict__", {}), __wrapped__=test)
        vars(self).update(outer)
        if not getattr(self, "__name__", "").startswith(_PREFIX):
            self._chosen()  # No runner would come to report that there are none.
        self.__signature__ = _with_variant(signature_of(first), required=bool(chosen))
        self._mark = None
        # pytest would skip a test that is parametrized by nothing.
        if chosen and (pytest := sys.modules.get("pytest")):
            self._mark = pytest.mark.parametrize(
                "variant", self.testcases, ids=repr
            ).mark
            self.pytestmark: list[object] = [
                *getattr(self, "pytestmark", ()),
                self._mark,
            ]

    def __set_name__(self, owner: type, name: str) -> None:
        needs_unrolling = issubclass(owner, unittest.TestCase) or isinstance(
            self._test_method, Iterable
        )
        if needs_unrolling and name.startswith(_PREFIX):
            delattr(owner, name)
            for i, test in enumerate(self):
                new = test.__name__ if vars(test)["__x_use_name__"] else f"{name}{i}"
                while new in vars(owner):
                    new += "_"
                setattr(owner, new, test)

    def __iter__(self) -> Iterator[_Test]:
        seen: collections.Counter[str] = collections.Counter()
        for case, variant in itertools.product(self._cases(), self._chosen()):
            test = self._single(case, variant)
            stem = getattr(case, "__name__", "")
            params = _ADDRESS.sub("", getattr(case, "__x_params_repr__", ""))
            suffix = f"_{params}_{variant.type}" if params else f"_{variant.type}"
            repeat = seen[stem + suffix]
            seen[stem + suffix] += 1
            test.__name__ = f"{stem}_{repeat}{suffix}" if repeat else stem + suffix
            # Told not to use the name, absl numbers the attribute's own.
            test.__x_use_name__ = _has_name_of_its_own(case)
            test.__x_params_repr__ = "" if test.__x_use_name__ else suffix.strip("_")
            yield test

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        chosen = self._chosen()
        if isinstance(given := kwargs.get("variant"), Variant):
            chosen = [given]
            del kwargs["variant"]
        return _run(list(itertools.product(self._cases(), chosen)), args, kwargs)

    def _chosen(self) -> list[Variant]:
        """There may be none at first, since a decorator above can add more."""
        if not self.testcases:
            raise ValueError(
                f"No variants selected for {getattr(self, '__name__', self)}. "
                "Choose some, as in @variants(with_jit=True), or use @all_variants."
            )
        return self.testcases

    def _cases(self) -> list[_Test]:
        test = self._test_method
        return list(test) if isinstance(test, Iterable) else [test]

    def _attributes(self) -> dict[str, Any]:
        """What decorators have set, such as marks, without what was added here."""
        attributes = {
            name: value
            for name, value in vars(self).items()
            if name not in (*functools.WRAPPER_ASSIGNMENTS, "__wrapped__")
        }
        del attributes["__signature__"]
        if marks := attributes.pop("pytestmark", None):
            attributes["pytestmark"] = [m for m in marks if m is not self._mark]
        return attributes

    def _single(self, case: _Test, variant: Variant) -> Any:
        def plain(*args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            return _run([(case, variant)], args, kwargs)

        is_async = inspect.iscoroutinefunction(case)
        test: Any = functools.wraps(case)(_AsyncTest(plain) if is_async else plain)
        attributes = self._attributes()
        if case is not self._test_method:  # absl has bound all but `self`.
            test.__signature__ = signature_of(case, follow_wrapped=False)
            marks = attributes.get("pytestmark", [])
            attributes["pytestmark"] = [*getattr(case, "pytestmark", ()), *marks]
        vars(test).update(attributes)
        return test


def _has_name_of_its_own(test: _Test) -> bool:
    """Whether a loader would find `test` by its name, and no other test has that.

    A decorator can have renamed it to `wrapper`. And all the tests that a factory makes
    share one name, so those of a subclass would hide those of its base.
    """
    scope, _, _ = getattr(test, "__qualname__", "").rpartition(".")
    in_class_body = bool(scope) and not scope.endswith("<locals>")
    return in_class_body and getattr(test, "__name__", "").startswith(_PREFIX)


def _checked(cases: list[_Test]) -> _Test:
    """Returns the first test, if all can be run."""
    if not cases:
        raise ValueError("variants was given an empty collection of tests.")
    for case in cases:
        if isinstance(case, type | staticmethod | classmethod) or not callable(case):
            raise TypeError(
                f"variants decorates a test function or method, got {case!r}. It goes "
                "below @staticmethod and @classmethod, and its options need names."
            )
        body = inspect.unwrap(case, stop=lambda f: isinstance(f, _VariedTest))
        if isinstance(body, _VariedTest):
            raise TypeError(
                "Another decorator stands between two @variants. Join them into one."
            )
        if inspect.isgeneratorfunction(case) or inspect.isasyncgenfunction(case):
            raise TypeError(f"The test {case.__name__} yields, so it would never run.")
    return cases[0]


def _with_variant(signature: inspect.Signature, required: bool) -> inspect.Signature:
    """pytest parametrizes only what a function requires."""
    others = [each for each in signature.parameters.values() if each.name != "variant"]
    if not required:
        return signature.replace(parameters=others)
    own = signature.parameters.get("variant")
    if own is not None and own.default is own.empty:
        return signature
    added = inspect.Parameter("variant", inspect.Parameter.KEYWORD_ONLY)
    return signature.replace(parameters=sorted([*others, added], key=lambda p: p.kind))


def _run(
    runs: list[tuple[_Test, Variant]],
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> object:
    __tracebackhide__ = True
    several = len(runs) > 1

    async def run_coroutines() -> None:
        with _skips_put_off() as skips:
            for test, variant in runs:
                with skips(), _running(test, variant, args, kwargs, several) as given:
                    await test(*args, **given)

    if inspect.iscoroutinefunction(runs[0][0]):
        coroutine = run_coroutines()
        if args and isinstance(args[0], unittest.TestCase):
            args[0].addCleanup(_check_awaited, coroutine)
        return coroutine
    result = None
    with _skips_put_off() as skips:
        for test, variant in runs:
            with skips(), _running(test, variant, args, kwargs, several) as given:
                result = test(*args, **given)
    return result


def _check_awaited(coroutine: Coroutine[object, object, None]) -> None:
    if inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED:
        coroutine.close()
        raise RuntimeError(
            "The test is async and nothing awaited it, so it checked nothing. Inherit "
            "unittest.IsolatedAsyncioTestCase, and put only async decorators above it."
        )


@contextlib.contextmanager
def _skips_put_off() -> Iterator[Callable[[], contextlib.AbstractContextManager[None]]]:
    """Raises a run's skip only at the end, so that it cannot skip the other runs."""
    __tracebackhide__ = True
    kinds: tuple[type[BaseException], ...] = (unittest.SkipTest,)
    if pytest := sys.modules.get("pytest"):
        kinds += (pytest.skip.Exception, pytest.xfail.Exception)
    skips = []

    @contextlib.contextmanager
    def keeping_skip() -> Iterator[None]:
        try:
            yield
        except kinds as skip:
            skips.append(skip)

    yield keeping_skip
    if skips:
        raise skips[0]


@contextlib.contextmanager
def _running(
    test: _Test,
    variant: Variant,
    args: tuple[Any, ...],
    kwargs: dict[str, object],
    one_of_several: bool,
) -> Iterator[dict[str, object]]:
    """Hands `variant` to one run of `test`, and yields the keywords for its call."""
    __tracebackhide__ = True
    names = list(signature_of(test).parameters)
    in_test_case = bool(args) and isinstance(args[0], unittest.TestCase)
    if in_test_case or (args and names[:1] in (["self"], ["cls"])):
        args[0].variant = variant
    # A test that absl has bound can have a parameter of its own with this name.
    is_bound = hasattr(test, "__x_params_repr__") or hasattr(test, "__x_use_name__")
    if "variant" in names[len(args) :] and not is_bound:
        kwargs = {"variant": variant, **kwargs}
    with contextlib.ExitStack() as stack:
        if one_of_several and in_test_case:
            stack.enter_context(args[0].subTest(variant=variant))
        stack.enter_context(variant.machine())
        try:
            yield kwargs
            if not variant.used:
                raise RuntimeError(
                    "The test has variants but never calls self.variant or its "
                    f"`variant` argument, so {variant} checked nothing. Wrap the "
                    "function under test in it, or remove @variants."
                )
        except Exception as error:
            if one_of_several:
                error.add_note(f"in the variant {variant}")
            raise
        finally:
            variant.used = False
