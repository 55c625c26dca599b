"""A call of a jitted function or an executable, taken apart for compiling."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from types import UnionType
from typing import NamedTuple, Self

import jax
import numpy as np
from jax.stages import Compiled, Lowered, Traced

from faketools._asserts.common import leaves
from faketools._asserts.common.assertion import Misuse
from faketools._jax.compiled.jit_arguments import dynamic_arguments, is_jitted
from faketools._jax.hooks import tiles
from faketools._programs import inner_call
from faketools._programs.inner_call import InnerCall
from faketools._programs.stages import takes_arguments, unwrapped
from faketools._util.signatures import signature_of
from faketools._util.text import brief, describe

ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct, jax.Ref)


class Origin(NamedTuple):
    """The caller's argument that holds a leaf, and a name such as `state['w']`."""

    argument: int | str | None
    name: str


@dataclasses.dataclass(frozen=True)
class Call:
    """`function` is jitted, or a `Compiled`, or a library's wrapper of either.

    A wrapper such as `nnx.jit` rearranges its arguments. `inputs` and `stage` are
    those of the call that reaches JAX, and `origins` leads back to the caller's.
    """

    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: Mapping[str, object]

    @classmethod
    def of(
        cls, function: object, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> Self | None:
        """Sees through methods and partials. Returns None if there is no jit below."""
        function, args, kwargs = inner_call.unbound(function, args, kwargs)
        if _is_stage(function, Traced | Lowered):
            raise Misuse(
                "a Traced or a Lowered cannot be called. Pass the jitted function and "
                "its arguments."
            )
        if callable(function) and (
            takes_arguments(function) or _is_stage(function, Compiled)
        ):
            return cls(function, args, kwargs)
        return None

    @classmethod
    def jitting(cls, function: object, args: tuple[object, ...]) -> Self:
        """Like `of`, but jits a plain function."""
        if call := cls.of(function, args, {}):
            return call
        if not callable(function):
            raise Misuse(
                f"fn must be a function or an executable, got {brief(function)}."
            )
        return cls(_Jitted(function), args, {})

    @property
    def is_compiled(self) -> bool:
        return _is_stage(self.function, Compiled)

    @property
    def stage(self) -> Traced | Compiled:
        """What has the `args_info` and `out_info` of the call."""
        return self._inner.stage

    def inputs(self) -> tuple[tuple[object, ...], dict[str, object]]:
        """Returns what the executable is called with: no static arguments."""
        inner = self._inner
        positions, keywords = _dynamic(inner.function, inner.args, inner.kwargs)
        args = tuple(inner.args[i] for i in positions)
        return args, {name: inner.kwargs[name] for name in keywords}

    @functools.cached_property
    def origins(self) -> list[Origin]:
        """Has an entry for each leaf of `inputs()`."""
        if self._inner.function is self.function:
            return [origin for origin, _ in self.given()]
        by_identity = collections.defaultdict[int, list[Origin]](list)
        for origin, leaf in reversed(list(self.given())):
            if isinstance(leaf, ARRAYS):
                by_identity[id(leaf)].append(origin)
        origins = []
        for path, leaf in jax.tree.leaves_with_path(self.inputs()):
            unknown = Origin(None, f"args{jax.tree_util.keystr(path[1:])}")
            origins.append((by_identity[id(leaf)] or [unknown]).pop())
        return origins

    def check_inputs(self) -> None:
        """Refuses arguments with which the call could not be made now."""
        for origin, leaf in self.given():
            if isinstance(leaf, jax.core.Tracer):
                problem = "is being traced. Assert outside jit, grad and vmap."
            elif isinstance(leaf, jax.Array) and leaf.is_deleted():
                problem = "was deleted, perhaps by donation. Assert before the call."
            else:
                continue
            raise Misuse(f"{origin.name} {problem}")
        if self.is_compiled and isinstance(self.stage, Compiled):
            self._check_types(self.stage)

    @contextlib.contextmanager
    def lowered(self) -> Iterator[Lowered]:
        """Gives a lowering that can be compiled, in the block, without an abort."""
        with jax.disable_jit(False), contextlib.ExitStack() as stack:
            lowered = _lower(self._inner)
            if tiles.shows_tiles_to_cpu(lowered):
                stack.enter_context(tiles.tiles_as_labels())
                lowered = _lower(self._find_inner())
            yield lowered

    @functools.cached_property
    def _inner(self) -> InnerCall:
        return self._find_inner()

    def _find_inner(self) -> InnerCall:
        function, args, kwargs = self.function, self.args, self.kwargs
        if isinstance(function, Compiled):
            return InnerCall(function, args, kwargs, function)
        if self.is_compiled:
            inner = inner_call.executed_by(lambda: function(*args, **kwargs))
        else:
            inner = inner_call.traced_by(function, args, kwargs)
        if inner is None:
            raise Misuse(f"{brief(function)} makes no call of jax.jit to be checked.")
        return inner

    def _check_types(self, compiled: Compiled) -> None:
        structure: object
        flat, structure = jax.tree.flatten(self.inputs())
        if compiled.in_tree != structure:
            raise Misuse(
                "the arguments are not those of the executable, which takes no static "
                f"ones: expected {compiled.in_tree}, got {structure}."
            )
        wanted = jax.tree.leaves(compiled.args_info)
        for i, (leaf, info) in enumerate(zip(flat, wanted, strict=True)):
            given = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
            if (given.shape, given.dtype) != (info.shape, info.dtype):
                raise Misuse(
                    f"{self.origins[i].name} is {describe(given)}, but the executable "
                    f"was compiled for {describe(info)}."
                )

    def given(self) -> Iterator[tuple[Origin, object]]:
        """Yields the leaves as the caller gave them, but for jit's static ones."""
        positions, keywords = _dynamic(self.function, self.args, self.kwargs)
        names = self._parameters()
        named: list[tuple[int | str, str, object]] = [
            (i, names[i] if i < len(names) else f"args[{i}]", self.args[i])
            for i in positions
        ]
        named += [(name, name, self.kwargs[name]) for name in sorted(keywords)]
        for argument, name, value in named:
            flat = zip(leaves.paths(value), jax.tree.leaves(value), strict=True)
            yield from ((Origin(argument, name + path), leaf) for path, leaf in flat)

    def _parameters(self) -> list[str]:
        try:
            parameters = signature_of(self.function).parameters.values()
        except (ValueError, TypeError):
            return []
        return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _is_stage(function: object, kind: type | UnionType) -> bool:
    return not is_jitted(function) and isinstance(unwrapped(function), kind)


def _dynamic(
    function: object, args: tuple[object, ...], kwargs: Mapping[str, object]
) -> tuple[list[int], list[str]]:
    if is_jitted(function):
        return dynamic_arguments(function, args, kwargs)
    return list(range(len(args))), list(kwargs)


def _lower(inner: InnerCall) -> Lowered:
    assert isinstance(inner.stage, Traced)
    lowered: Lowered = inner.stage.lower()
    return lowered


class _Jitted:
    """Jits a function whose arguments and results may have callable leaves."""

    def __init__(self, function: Callable[..., object]) -> None:
        self.__wrapped__ = function
        self.__name__ = getattr(function, "__name__", "fn")

    def __call__(self, *args: object) -> object:
        return self.__wrapped__(*args)

    def lower(self, *args: object) -> Lowered:
        def arrays_of(tree: object) -> object:
            return jax.tree.map(lambda x: None if leaves.is_structure(x) else x, tree)

        flat, structure = jax.tree.flatten(args)

        def function(*traced: object) -> object:
            arrays = iter(jax.tree.leaves(traced))
            before = [x if leaves.is_structure(x) else next(arrays) for x in flat]
            arguments = jax.tree.unflatten(structure, before)
            result = arrays_of(self.__wrapped__(*arguments))
            # A model that is updated in place has results that are not returned.
            old = set(map(id, before))
            updates = [x for x in jax.tree.leaves(arguments) if id(x) not in old]
            return (result, arrays_of(updates)) if updates else result

        function.__name__ = self.__name__
        return jax.jit(function).lower(*map(arrays_of, args))


def split_last(
    name: str, keyword: object, args: tuple[object, ...]
) -> tuple[object, tuple[object, ...]]:
    """Separates a call's arguments from a parameter that follows them, or is named."""
    if keyword is not None:
        return keyword, args
    if not args:
        raise Misuse(f"{name} is missing. Give it after the arguments, as {name}=.")
    return args[-1], args[:-1]
