"""Pickles that cross between a parent and its hosts."""

import contextlib
import functools
import inspect
import io
import marshal
import pickle
import sys
import unittest
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, cast

import jax
import numpy as np
from typing_extensions import Format, get_annotations

from faketools._errors import ForeignDeviceError
from faketools._hosts.shards import exactly
from faketools._jax.tracers import concrete_array_type
from faketools._util.prng_keys import is_key

_Reduced = tuple[object, ...]
"""What `__reduce__` returns."""


def require_cloudpickle(feature: str) -> None:
    try:
        import cloudpickle  # noqa: F401
    except ImportError as error:
        raise ModuleNotFoundError(
            f"{feature} needs cloudpickle to send code to hosts. It is in the "
            "extra faketools[hosts]; or run `pip install cloudpickle`.",
            name="cloudpickle",
        ) from error


class Codec:
    """One end of the exchange.

    Devices travel as their position in a list that each end has. A class that the
    parent sent comes back as a reference: if it came back by value, cloudpickle
    would overwrite the methods of the parent's class with the host's copies.
    """

    def __init__(
        self, devices: Sequence[jax.Device] = (), *, on_host: bool = False
    ) -> None:
        self.on_host = on_host
        self._classes: dict[int, type] = {}
        self._keys: dict[int, int] = {}
        self.use_devices(devices)

    def use_devices(self, devices: Sequence[jax.Device]) -> None:
        self._devices = devices
        self._positions = {device: i for i, device in enumerate(devices)}

    def dumps(self, value: object) -> bytes:
        file, classes = io.BytesIO(), dict[int, type]()

        def reduce(each: object) -> _Reduced | None:
            if not isinstance(each, type):
                return self._reduce_instance(each)
            if id(each) in self._keys:
                return _sent_class, (self._keys[id(each)],)
            if not self.on_host:
                classes[id(each)] = each
            return None

        pickler = _pickler_type()(file, reduce)
        pickler.dump(value)
        # The pickler remembers them, so these are references to the same classes.
        pickler.dump(dict(classes))
        self._classes.update(classes)
        return file.getvalue()

    def loads(self, data: bytes) -> Any:
        lookups: dict[str, Callable[[int], object]] = {
            _sent_class.__name__: self._classes.__getitem__,
            _device_at.__name__: self._device_at,
        }
        unpickler = _Unpickler(io.BytesIO(data), lookups)
        value = unpickler.load()
        if self.on_host:
            for key, cls in unpickler.load().items():
                self._classes[key], self._keys[id(cls)] = cls, key
        return value

    def dumps_exception(self, error: BaseException) -> list[bytes]:
        """Returns pickles of `error`, and of it without what may not unpickle."""
        pickles = []
        for bare in (False, True):
            with contextlib.suppress(Exception):
                version = _exception(type(error), (str(error),)) if bare else error
                pickles.append(self.dumps(version))
        return pickles

    def _device_at(self, position: int) -> jax.Device:
        if position >= len(self._devices):
            raise ForeignDeviceError(
                "it holds a device, mesh or sharding, which exists only on the host. "
                "Return device ids, or a sharding's spec."
            )
        return self._devices[position]

    def _reduce_instance(self, value: Any) -> _Reduced | None:
        kind = type(value)
        if kind is jax.Device:
            if value not in self._positions:
                raise ForeignDeviceError(
                    f"the device {value!r} exists only in this process. Take devices "
                    "and meshes from jax.devices() on the host."
                )
            return _device_at, (self._positions[value],)
        if kind is CodeType:
            # Some releases of cloudpickle drop the file name that tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        if kind is _jitted_type():
            return _reduce_jitted(value)
        if issubclass(kind, BaseException):
            return _reduce_exception(value)
        if issubclass(kind, unittest.TestCase):
            return _reduce_test_case(value)
        if self.on_host and isinstance(value, jax.Array):
            with exactly():
                return _reduce_result(value)
        if kind is concrete_array_type():
            # JAX's own pickle narrows a 64-bit array that is loaded while x64 is off.
            with exactly():
                rebuild, args = value.__reduce__()
            return _call_exactly, (rebuild, *args)
        return None


@functools.cache
def _pickler_type() -> Callable[..., pickle.Pickler]:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def __init__(
            self, file: io.BytesIO, reduce: Callable[[object], _Reduced | None]
        ) -> None:
            super().__init__(file)
            self._reduce = reduce

        def reducer_override(self, value: object) -> object:
            reduced = self._reduce(value)
            if reduced is None:
                with _annotations_readable(value):
                    return super().reducer_override(value)
            return reduced

    return Pickler


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, lookups: dict[str, Callable[[int], object]]):
        super().__init__(file)
        self._lookups = lookups

    def find_class(self, module: str, name: str) -> object:
        if module == __name__ and name in self._lookups:
            return self._lookups[name]
        return super().find_class(module, name)


def _sent_class(key: int) -> type:
    raise pickle.UnpicklingError("Only a Codec can look up a class that it sent.")


def _device_at(position: int) -> jax.Device:
    raise pickle.UnpicklingError("Only a Codec can look up one of its devices.")


def _call_exactly(function: Callable[..., object], *args: object) -> object:
    with exactly():
        return function(*args)


def _reduce_result(array: jax.Array) -> _Reduced:
    """NumPy keeps the dtype whatever the parent's settings, and needs no backend."""
    if not (array.is_fully_addressable or array.is_fully_replicated):
        raise TypeError(
            f"other hosts hold parts of the {array.dtype}{list(array.shape)} array. "
            "Return jax.experimental.multihost_utils.process_allgather(x, tiled=True), "
            "or [shard.data for shard in x.addressable_shards]."
        )
    if is_key(array):
        impl = jax.random.key_impl(array)
        wrap = functools.partial(jax.random.wrap_key_data, impl=impl)
        return _call_exactly, (wrap, jax.random.key_data(array))
    return np.array, (jax.device_get(array),)


@functools.cache
def _jitted_type() -> type:
    return type(jax.jit(abs))


def _reduce_jitted(function: object) -> _Reduced:
    """JAX's own pickle drops the attributes that `lower`, `trace` and names need."""
    make, arguments, state = tuple(function.__reduce_ex__(pickle.HIGHEST_PROTOCOL))[:3]
    attributes = {k: v for k, v in vars(function).items() if k.startswith("_")}
    return make, arguments, (state, attributes), None, None, _restore_jitted


def _restore_jitted(function: Any, state: tuple[object, dict[str, object]]) -> None:
    function.__setstate__(state[0])
    vars(function).update(state[1])


def _reduce_exception(error: BaseException) -> _Reduced | None:
    """Pickle calls `__init__` with `args`, which few custom exceptions survive."""
    kind = type(error)
    if isinstance(kind.__init__, FunctionType) and (
        kind.__reduce__ is BaseException.__reduce__
        and kind.__reduce_ex__ is BaseException.__reduce_ex__
    ):
        return _exception, (kind, error.args), vars(error)
    return None


def _exception(kind: type[BaseException], args: tuple[object, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error


def _reduce_test_case(case: unittest.TestCase) -> _Reduced:
    """A closure over `self` gets the test's own attributes, not its runner's."""
    bases = [unittest.TestCase]
    if absltest := sys.modules.get("absl.testing.absltest"):
        bases.append(absltest.TestCase)
    base = next(base for base in reversed(bases) if isinstance(case, base))
    runners = {*vars(base()), "_exit_stack", case._testMethodName}
    own = {name: value for name, value in vars(case).items() if name not in runners}
    return _test_case, (type(case), base), own


def _test_case(
    kind: type[unittest.TestCase], base: type[unittest.TestCase]
) -> unittest.TestCase:
    case = object.__new__(kind)
    base.__init__(case)
    return case


@contextlib.contextmanager
def _annotations_readable(value: object) -> Iterator[None]:
    """cloudpickle evaluates a function's lazy annotations, which may name nothing."""
    annotate = inspect.isfunction(value) and getattr(value, "__annotate__", None)
    try:
        if annotate:
            inspect.get_annotations(cast(type, value))
    except NameError:
        value.__annotations__ = get_annotations(value, format=Format.STRING)
        try:
            yield
        finally:
            value.__annotate__ = annotate  # type: ignore[attr-defined]
    else:
        yield
