"""Lets JAX take arrays that are on stand-in devices, and so have no buffers there.

JAX's own array type is C++, crashes without buffers and cannot be subclassed. A
`StandInArray` has what JAX writes in C++ for that type, and borrows all that JAX writes
in Python.
"""

import contextlib
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.interpreters import mlir
from jax.sharding import Sharding

from faketools._jax.hooks.patch import Amended, changed, patched, wrapped
from faketools._jax.names import Names, private
from faketools._jax.tracers import concrete_array_type
from faketools._util.shared_patch import SharedPatch

Assemble = Callable[[ShapedArray, Sharding, list[jax.Array], bool], jax.Array]
"""Makes an array from one piece for each addressable device, in their order."""

_Claim = Callable[[Sharding, list[jax.Array]], object]
"""Says, by an array's sharding and its pieces, whether a subscriber assembles it."""


class StandInArray(jax.Array):
    __array_priority__ = 100
    __hash__ = None  # type: ignore[assignment]

    def real_buffers(self) -> list[jax.Array]:
        """Returns what must be ready for this to be. It raises if that is deleted."""
        raise NotImplementedError


def register(
    kind: type[StandInArray], as_constant: Callable[..., object] | None = None
) -> None:
    """Teaches JAX a type. That is for good, since arrays outlive their fake."""
    real = concrete_array_type()
    own = {
        name for c in kind.__mro__ if issubclass(c, StandInArray) for name in vars(c)
    }
    for name, value in vars(real).items():
        if name not in own and _is_written_in_python(value):
            setattr(kind, name, value)
    private.pytype_aval_mappings[kind] = operator.attrgetter("aval")
    private.register_canonicalize_value_handler(kind, None)
    adders = private.raw_jaxval_adders
    adders[kind] = adders[real]
    handler: Any = as_constant or private.get_constant_handler(real)
    mlir.register_constant_handler(kind, handler)


def _is_written_in_python(value: object) -> bool:
    function = value.fget if isinstance(value, property) else value
    return isinstance(function, types.FunctionType | type | jax.stages.Wrapped)


def on_assembly(
    is_ours: Callable[[Sharding], object], assemble: Assemble
) -> contextlib.AbstractContextManager[None]:
    """Makes JAX call `assemble` in place of its type, for shardings that are ours."""
    return _ASSEMBLERS.on((lambda sharding, _: is_ours(sharding), assemble))


def on_assembly_from(
    kind: type[StandInArray], assemble: Assemble
) -> contextlib.AbstractContextManager[None]:
    """Like `on_assembly`, for any array of which some piece is a `kind`."""
    return _ASSEMBLERS.on((lambda _, pieces: kind in map(type, pieces), assemble))


def compared_by_pmap(kind: type) -> contextlib.AbstractContextManager[None]:
    """Between hosts pmap compares types, where the rest of JAX asks `isinstance`."""
    return patched(
        Names.pmap_array_module, Amended(private.array_module, ArrayImpl=kind)
    )


class _AnyArrayType(type):
    def __instancecheck__(cls, value: object) -> bool:
        return issubclass(type(value), (concrete_array_type(), StandInArray))

    def __getattr__(cls, name: str) -> object:
        return getattr(concrete_array_type(), name)

    # A module that is imported meanwhile may use the type as a key.
    def __hash__(cls) -> int:
        return hash(concrete_array_type())

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is concrete_array_type()

    def __call__(
        cls,
        aval: ShapedArray,
        sharding: Sharding,
        arrays: list[jax.Array],
        committed: bool,
        _skip_checks: bool = False,
    ) -> object:
        real = concrete_array_type()
        for is_ours, assemble in _ASSEMBLERS.settings():
            if not is_ours(sharding, arrays):
                continue
            if type(arrays) is not list or not all(isinstance(x, cls) for x in arrays):
                raise TypeError(f"An array is made from a list of arrays: {arrays!r}.")
            if not _skip_checks:
                # Before JAX 0.12 this is a method, which makes no use of its instance.
                check = Names.check_shards.unbound.__get__(cls)
                arrays = check(arrays, sharding, aval)
            return assemble(aval, sharding, arrays, committed)
        return real(aval, sharding, arrays, committed, _skip_checks)


class _AnyArray(metaclass=_AnyArrayType):
    """Takes the name of JAX's array type, in the module where JAX calls that type."""


def _with_real_buffers(
    original: Callable[[list[jax.Array]], object], arrays: Sequence[Any]
) -> object:
    return original(
        [
            buffer
            for x in arrays
            for buffer in (
                x.real_buffers() if issubclass(type(x), StandInArray) else [x]
            )
        ]
    )


@contextlib.contextmanager
def _stand_ins_taken(_: object) -> Iterator[None]:
    with (
        patched(Names.array_type_in_its_module, _AnyArray),
        changed(Names.pmap_array_module, _with_real_type, innermost=True),
        wrapped(Names.batched_block_until_ready, _with_real_buffers),
        wrapped(Names.batched_copy_to_host_async, _with_real_buffers),
    ):
        yield


def _with_real_type(module: types.ModuleType) -> object:
    return Amended(module, ArrayImpl=concrete_array_type())


_ASSEMBLERS: SharedPatch[tuple[_Claim, Assemble]] = SharedPatch(_stand_ins_taken)
