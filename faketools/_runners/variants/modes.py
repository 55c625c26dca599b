"""The five ways in which a test's `variant` runs a function."""

import contextlib
import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from faketools._devices.fake import fake_devices
from faketools._jax.arrays import uncommitted_copy
from faketools._jax.releases import single_device_sharding
from faketools._pmap.fake import PMAP_MODE, fake_pmap
from faketools._replace_chex import obey_chex_flags
from faketools._util.arguments import MAX_DEVICES, check_booleans, checked_count
from faketools._util.signatures import signature_of

# How many replicas `with_pmap` runs on a machine with one device.
DEFAULT_REPLICAS = 4

_Function = Callable[..., object]
_Item = TypeVar("_Item", int, str)
# The position or the name of each static argument, with its type and its value.
_Untouched = tuple[tuple[int | str, type, object], ...]


class ChexVariantType(enum.Enum):
    """Which variant a test is running, as `self.variant.type` gives it.

    Example:
        >>> @faketools.variants(with_jit=True)
        ... def test_it(variant):
        ...     variant(abs)(1)
        ...     print(variant.type is faketools.ChexVariantType.WITH_JIT)
        >>> test_it()
        True
    """

    __module__ = "faketools"

    WITH_JIT = 1
    WITHOUT_JIT = 2
    WITH_DEVICE = 3
    WITHOUT_DEVICE = 4
    WITH_PMAP = 5

    def __str__(self) -> str:
        return f"_{self.name.lower()}"


@dataclasses.dataclass(frozen=True)
class _Options:
    """One call serves every variant, so each reads only the options meant for it."""

    static_argnums: int | Iterable[int] | None = None
    static_argnames: str | Iterable[str] | None = None
    device: jax.Device | None = None
    backend: str | None = None
    ignore_argnums: int | Iterable[int] = ()
    broadcast_args_to_devices: bool = True
    reduce_fn: str | _Function | None = "first_device_output"
    n_devices: int | None = None
    axis_name: Hashable = "i"
    devices: Sequence[jax.Device] | None = None
    in_axes: object = 0
    static_broadcasted_argnums: int | Iterable[int] = ()

    def one_device(self) -> jax.Device | None:
        if self.device is not None and self.backend is not None:
            raise ValueError("variant: give `device` or `backend`, not both.")
        if self.backend is None:
            return self.device
        return jax.local_devices(backend=self.backend)[0]


_OPTION_NAMES = [field.name for field in dataclasses.fields(_Options)]


class Variant:
    """What a test gets as `self.variant`: a decorator, with or without options."""

    def __init__(self, type: ChexVariantType) -> None:
        self.type = type
        self.used = False

    def __repr__(self) -> str:
        return self.type.name.lower()

    def __call__(
        self, fn: _Function | None = None, static_argnums: object = None, **options: Any
    ) -> Any:
        self.used = True
        if unknown := sorted(options.keys() - _OPTION_NAMES):
            raise ValueError(
                f"Unknown arguments for variant: {unknown}. It takes {_OPTION_NAMES}."
            )
        if static_argnums is not None:
            options["static_argnums"] = static_argnums
        if fn is None:
            return functools.partial(self, **options)
        if not callable(fn):
            raise TypeError(f"variant needs a function to wrap, got {fn!r}.")
        return _BUILDERS[self.type](fn, _Options(**options))

    @contextlib.contextmanager
    def machine(self) -> Iterator[None]:
        """Gives a pmap test several CPU devices, so that it can count and use them."""
        obey_chex_flags(self.type is ChexVariantType.WITH_PMAP, jax.device_count)
        with contextlib.ExitStack() as stack:
            if (
                self.type is ChexVariantType.WITH_PMAP
                and jax.device_count() == 1
                and jax.default_backend() == "cpu"
            ):
                stack.enter_context(fake_devices(DEFAULT_REPLICAS))
            yield


@dataclasses.dataclass(frozen=True)
class _Static:
    """The arguments that reach the function untouched."""

    numbers: tuple[int, ...]
    names: tuple[str, ...]

    @classmethod
    def of(
        cls, fn: _Function, options: _Options, also: int | Iterable[int] = ()
    ) -> "_Static":
        """As in jit, numbers alone or names alone cover both ways to pass them."""
        numbers = (*_as_tuple(options.static_argnums), *_as_tuple(also))
        names = _as_tuple(options.static_argnames)
        if not (numbers or names):
            return cls((), ())
        signature = _signature(fn)
        like_fn = functools.partial(fn)  # jit would evaluate the annotations of `fn`.
        vars(like_fn)["__signature__"] = signature
        # Refuses an argument that `fn` does not have.
        jax.jit(like_fn, static_argnums=numbers, static_argnames=names)
        either_way = {
            i: each.name
            for i, each in enumerate(signature.parameters.values() if signature else ())
            if each.kind is each.POSITIONAL_OR_KEYWORD
        }
        if options.static_argnames is None:
            names = tuple(either_way[i] for i in numbers if i in either_way)
        elif options.static_argnums is None:
            numbers += tuple(i for i in either_way if either_way[i] in names)
        return cls(numbers, names)

    def split(
        self, args: Sequence[object], kwargs: dict[str, object]
    ) -> tuple[_Untouched, tuple[object, ...], dict[str, object]]:
        """Returns the static arguments, and the call with None in their places."""
        places = {i % len(args) for i in self.numbers if -len(args) <= i < len(args)}
        static: list[tuple[int | str, object]] = [(i, args[i]) for i in sorted(places)]
        static += [(name, kwargs[name]) for name in self.names if name in kwargs]
        return (
            # With the types, a cache tells 1 from 1.0 and True.
            tuple((key, type(value), value) for key, value in static),
            tuple(None if i in places else arg for i, arg in enumerate(args)),
            {name: kwargs[name] for name in kwargs if name not in self.names},
        )


def _call(
    fn: _Function, static: _Untouched, args: Sequence[object], kwargs: dict[str, object]
) -> object:
    """Calls `fn` on the parts that `_Static.split` made."""
    args, kwargs = list(args), dict(kwargs)
    for key, _, value in static:
        if isinstance(key, str):
            kwargs[key] = value
        else:
            args[key] = value
    return fn(*args, **kwargs)


def _as_tuple(values: _Item | Iterable[_Item] | None) -> tuple[_Item, ...]:
    if values is None:
        return ()
    if isinstance(values, str) or not isinstance(values, Iterable):
        return (values,)
    return tuple(values)


def _signature(fn: _Function) -> inspect.Signature | None:
    try:
        return signature_of(fn)
    except (TypeError, ValueError):  # Some builtins have no signature.
        return None


def _with_leaves_moved(fn: _Function, move: _Function, static: _Static) -> _Function:
    @functools.wraps(fn, updated=())
    def moved(*args: object, **kwargs: object) -> object:
        untouched, args, kwargs = static.split(args, kwargs)
        # One by one, since a tree of all keywords would sort them.
        kwargs = {name: jax.tree.map(move, value) for name, value in kwargs.items()}
        return _call(fn, untouched, jax.tree.map(move, args), kwargs)

    return moved


def _put(leaf: object, device: jax.Device | None) -> object:
    try:
        jax.typeof(leaf)
    except TypeError:  # A string, say.
        return leaf
    return jax.device_put(leaf, device)


def _with_jit(fn: _Function, options: _Options) -> _Function:
    static, device = _Static.of(fn, options), options.one_device()
    jit = functools.partial(
        jax.jit, fn, static_argnums=static.numbers, static_argnames=static.names
    )
    if device is None:
        return jit()
    # jit's own `device` and `backend` are deprecated.
    placed = jit(out_shardings=single_device_sharding(device))
    return _with_leaves_moved(placed, lambda leaf: _put(leaf, device), static)


def _without_jit(fn: _Function, options: _Options) -> _Function:
    _Static.of(fn, options)
    return fn


def _with_device(fn: _Function, options: _Options) -> _Function:
    static = _Static.of(fn, options, also=options.ignore_argnums)
    device = options.one_device()
    return _with_leaves_moved(fn, lambda leaf: _put(leaf, device), static)


def _without_device(fn: _Function, options: _Options) -> _Function:
    def fetch(leaf: object) -> object:
        return jax.device_get(leaf) if isinstance(leaf, jax.Array) else leaf

    return _with_leaves_moved(fn, fetch, _Static.of(fn, options))


def _with_pmap(fn: _Function, options: _Options) -> _Function:
    static = _Static.of(fn, options, also=options.static_broadcasted_argnums)
    reduce = _reducer(options.reduce_fn)
    axes = _argument_axes(options)

    # A broadcast argument is an unmapped one, so the first gives pmap its size.
    @functools.wraps(fn, assigned=("__name__",), updated=())
    def replica(
        _: object,
        untouched: _Untouched,
        args: Sequence[object],
        kwargs: dict[str, object],
    ) -> object:
        return _call(fn, untouched, args, kwargs)

    del replica.__wrapped__

    @functools.cache
    def pmapped(devices: tuple[jax.Device, ...] | None) -> _Function:
        mapped: _Function = jax.pmap(
            replica,
            options.axis_name,
            in_axes=(0, None, *axes),
            static_broadcasted_argnums=1,
            devices=devices,
            backend=options.backend,
        )
        return mapped

    @functools.wraps(fn, updated=())
    def on_replicas(*args: object, **kwargs: object) -> object:
        untouched, args, kwargs = static.split(args, kwargs)
        count, devices = _replicas(options, _mapped_sizes(axes, (args, kwargs)))
        with fake_pmap(devices is None and PMAP_MODE.current() is None):
            results = pmapped(devices)(np.arange(count), untouched, args, kwargs)
        return reduce(results)

    return on_replicas


def _argument_axes(options: _Options) -> tuple[object, object]:
    """Returns `in_axes` for the positional arguments and for the keywords."""
    broadcast, axes = options.broadcast_args_to_devices, options.in_axes
    check_booleans("variant", broadcast_args_to_devices=broadcast)
    if not broadcast:
        return tuple(axes) if isinstance(axes, list) else axes, 0
    if axes != 0:
        raise ValueError(
            "variant: `in_axes` says how to split the arguments, but they are being "
            "copied to each replica. Pass broadcast_args_to_devices=False with it."
        )
    return None, None


def _mapped_sizes(axes: object, arguments: object) -> set[int]:
    sizes = set()

    def note(axis: int | None, subtree: object) -> None:
        for shape in map(np.shape, jax.tree.leaves(subtree)):
            if axis is not None and -len(shape) <= axis < len(shape):
                sizes.add(shape[axis])

    jax.tree.map(note, axes, arguments, is_leaf=lambda axis: axis is None)
    return sizes


def _replicas(
    options: _Options, sizes: set[int]
) -> tuple[int, tuple[jax.Device, ...] | None]:
    """Returns how many replicas to run, and their devices if there are enough."""
    chosen = options.devices is not None
    devices = tuple(
        jax.local_devices(backend=options.backend)
        if options.devices is None
        else options.devices
    )
    if options.n_devices is not None:
        count = checked_count("variant", "n_devices", options.n_devices, MAX_DEVICES)
    elif chosen:
        count = len(devices)
    elif sizes:
        count = max(sizes)
    else:
        count = len(devices) if len(devices) > 1 else DEFAULT_REPLICAS
    if sizes - {count}:
        raise ValueError(
            f"variant: with_pmap runs {count} replicas, but the mapped axes have sizes "
            f"{sorted(sizes)}. Give each one entry per replica, or pass "
            "broadcast_args_to_devices=True."
        )
    if chosen and not 0 < count <= len(devices):
        raise ValueError(
            f"variant: with_pmap needs {count or 'some'} devices, but `devices` has "
            f"{len(devices)}."
        )
    return count, devices[:count] if count <= len(devices) else None


def _reducer(reduce_fn: object) -> _Function:
    if callable(reduce_fn):
        return reduce_fn
    if reduce_fn == "first_device_output":
        return functools.partial(jax.tree.map, _of_first_replica)
    if reduce_fn in ("identity", None):
        return lambda results: results
    raise ValueError(
        "variant: reduce_fn must be a function, 'first_device_output', 'identity' or "
        f"None, got {reduce_fn!r}."
    )


def _of_first_replica(leaf: jax.Array) -> jax.Array:
    if isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "committed", False):
        return leaf[0]
    # Uncommitted, it combines with any other array of the test, as under jit.
    return uncommitted_copy(leaf.addressable_shards[0].data[0])


_BUILDERS = {
    ChexVariantType.WITH_JIT: _with_jit,
    ChexVariantType.WITHOUT_JIT: _without_jit,
    ChexVariantType.WITH_DEVICE: _with_device,
    ChexVariantType.WITHOUT_DEVICE: _without_device,
    ChexVariantType.WITH_PMAP: _with_pmap,
}
