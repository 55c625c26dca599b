"""Takes over colocated Python beneath its names, so that every alias follows.

JAX keeps its own decorators, `specialize`, and its cache of one program for each
input spec. Only the making of such a program, and the finding of CPU devices, change.
"""

import contextlib
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CellType, SimpleNamespace
from typing import Any, NamedTuple, Protocol

import jax
from jax.tree_util import PyTreeDef

from faketools._jax.hooks.patch import Wrapper, patched, wrapped
from faketools._jax.lookup import member, unsupported
from faketools._jax.names import Names, private

_PACKAGE = "jax.experimental.colocated_python"


class Method(NamedTuple):
    """A method of a colocated object, which is made when it is first called."""

    instance: int
    name: str
    constructor: Callable[[], object]


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A colocated function or method, specialized to one spec of inputs.

    Attributes:
        function: The user's function, or JAX's stand-in for the method, which lives
            for as long as the method can be called.
        in_specs: The specs of `(args, kwargs)`: given, or those of the first call.
    """

    name: str
    function: Callable[..., object]
    method: Method | None
    in_specs: object
    out_specs_fn: Callable[..., object] | None
    devices: tuple[jax.Device, ...]


class _FunctionInfo(Protocol):
    """The part of JAX's record of a colocated function that is read here."""

    fun: Callable[..., object]


class _Specialization(Protocol):
    """JAX's record of what `specialize` and the first call have fixed."""

    in_specs_treedef: PyTreeDef
    in_specs_leaves: tuple[jax.ShapeDtypeStruct, ...]
    out_specs_fn: Callable[..., object] | None
    devices: Sequence[jax.Device]


class Runtime(Protocol):
    def cpu_devices(self, devices: Sequence[jax.Device]) -> list[jax.Device]: ...

    def cpu_mesh(self, mesh: jax.sharding.Mesh) -> jax.sharding.Mesh: ...

    def check_arrays(self, name: str, args: object, kwargs: object) -> None:
        """Raises if an input has no spec, so that no program can be made for it."""

    def check(self, program: Program) -> None:
        """Raises if no call of `program` could be right."""

    def call(self, program: Program, args: object, kwargs: object) -> object: ...


@contextlib.contextmanager
def colocated_python_taken_over(
    current: Callable[[], Runtime | None],
) -> Iterator[None]:
    real_specialize = private.colocated_specialize

    def dispatcher(
        info: _FunctionInfo, specialization: _Specialization
    ) -> Callable[..., object]:
        program = functools.cache(lambda: _program(info, specialization))
        real = functools.cache(lambda: real_specialize(info, specialization))

        # JAX caches this, so it may be called after the fake has ended.
        def call(*args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            if runtime := current():
                return runtime.call(program(), args, kwargs)
            return real()(*args, **kwargs)

        return call

    def specialize(
        info: _FunctionInfo, specialization: _Specialization
    ) -> Callable[..., object]:
        # Raising here keeps JAX from remembering the devices of a wrong call.
        if runtime := current():
            runtime.check(_program(info, specialization))
        return dispatcher(info, specialization)

    def get(
        real_get: Wrapper,
        self: object,
        leaves: Sequence[object],
        tree: PyTreeDef,
        info: _FunctionInfo,
        specialization: _Specialization,
    ) -> object:
        # JAX would fail on these with an AttributeError.
        if not all(map(is_concrete, leaves)) and (runtime := current()):
            runtime.check_arrays(_identify(info.fun)[0], *tree.unflatten(leaves))
        return real_get(self, leaves, tree, info, specialization)

    def cpu_devices(real_devices: Wrapper, devices: Sequence[jax.Device]) -> object:
        runtime = current()
        return runtime.cpu_devices(devices) if runtime else real_devices(devices)

    def cpu_mesh(real_mesh: Wrapper, mesh: jax.sharding.Mesh) -> object:
        runtime = current()
        return runtime.cpu_mesh(mesh) if runtime else real_mesh(mesh)

    with (
        patched(Names.colocated_specialize, specialize),
        wrapped(Names.colocated_cpu_devices, cpu_devices),
        wrapped(Names.colocated_cpu_mesh, cpu_mesh),
        wrapped(Names.colocated_lookup, get),
        _real_programs_diverted(dispatcher),
    ):
        yield


def is_concrete(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)


def serialize_as_jax_does(value: object) -> None:
    """Raises if real colocated Python could not send `value`."""
    private.colocated_serialize(value)


@contextlib.contextmanager
def _real_programs_diverted(
    dispatcher: Callable[[_FunctionInfo, _Specialization], Callable[..., object]],
) -> Iterator[None]:
    """Reaches the programs that JAX made and cached while no fake was on.

    Dropping them would lose their objects' state, so what they execute is swapped.
    """
    # Weak, so that an object is still released with its wrapper.
    originals = weakref.WeakKeyDictionary[Callable[..., object], object]()
    try:
        for program in _real_programs():
            info, specialization, execute = _cells(program)
            originals[program] = execute.cell_contents
            execute.cell_contents = dispatcher(
                info.cell_contents, specialization.cell_contents
            )
        yield
    finally:
        for program, original in list(originals.items()):
            _cells(program)[-1].cell_contents = original


def _real_programs() -> set[Callable[..., object]]:
    # Each object has a maker of its own, known only by how its caches are cleared.
    registry = member(private.ColocatedMaker, "JAX_CACHE")
    clearers = list(member(registry, "_callbacks").values())
    makers = [SimpleNamespace(**inspect.getclosurevars(c).nonlocals) for c in clearers]
    found = set()
    for maker in (private.colocated_default_maker, *makers):
        found.update(member(maker, "specialized_functions"))
        for collection in member(maker, "specialized_collections"):
            found.update(member(collection, "_id_to_compiled").values())
    return {program for program in found if program.__module__ != __name__}


def _cells(program: Any) -> list[CellType]:
    cells = dict(zip(program.__code__.co_freevars, program.__closure__, strict=True))
    try:
        return [cells[n] for n in ("info", "specialization", "async_execution_func")]
    except KeyError as error:
        raise unsupported(f"the closure of {_PACKAGE}.func.specialized_func") from error


def _identify(function: Callable[..., object]) -> tuple[str, Method | None]:
    if type(function).__module__ != f"{_PACKAGE}.obj":
        return getattr(function, "__name__", type(function).__name__), None
    held = _closed_over(function)
    cls, name = held["cls"], held["method_name"]
    constructor = functools.partial(cls, *held["init_args"], **held["init_kwargs"])
    return f"{cls.__name__}.{name}", Method(held["uid"], name, constructor)


def _program(info: _FunctionInfo, specialization: _Specialization) -> Program:
    name, method = _identify(info.fun)
    in_specs = specialization.in_specs_treedef.unflatten(specialization.in_specs_leaves)
    match in_specs:
        case [[*args], dict(kwargs)]:  # Lists serve as well as tuples.
            in_specs = tuple(args), kwargs
    return Program(
        name,
        info.fun,
        method,
        in_specs,
        specialization.out_specs_fn,
        tuple(specialization.devices),
    )


def _closed_over(caller: object) -> dict[str, Any]:
    held: dict[str, Any] = {}
    for value in vars(type(caller)).values():
        if inspect.isfunction(value):
            held |= inspect.getclosurevars(value).nonlocals
    if not held.keys() >= {"uid", "cls", "init_args", "init_kwargs", "method_name"}:
        raise unsupported(f"the closure of {_PACKAGE}.obj.MethodCallerAtBackend")
    return held
