"""A call of a jitted function or an executable, taken apart for compiling."""

import contextlib
import dataclasses
import functools
import inspect
import types
from collections.abc import Iterator, Mapping
from typing import Any, Self

import jax

from faketools._asserts.common import leaves
from faketools._asserts.common.assertion import Misuse
from faketools._jax.compiled.jit_arguments import dynamic_arguments, is_jitted
from faketools._jax.patches import tiles
from faketools._util.text import describe


@dataclasses.dataclass(frozen=True)
class Call:
    """`function` is jitted, or is a `Compiled`."""

    function: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @classmethod
    def of(
        cls, function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Self | None:
        """Sees through methods and partials. Returns None if there is no jit below."""
        if isinstance(function, types.MethodType):
            return cls.of(function.__func__, (function.__self__, *args), kwargs)
        if isinstance(function, functools.partial):
            merged = {**function.keywords, **kwargs}
            return cls.of(function.func, (*function.args, *args), merged)
        if is_jitted(function) or isinstance(function, jax.stages.Compiled):
            return cls(function, args, kwargs)
        return None

    @property
    def is_compiled(self) -> bool:
        return isinstance(self.function, jax.stages.Compiled)

    def inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns what the executable is called with: no static arguments."""
        positions, keywords = self._dynamic()
        args = tuple(self.args[i] for i in positions)
        return args, {name: self.kwargs[name] for name in keywords}

    def input_names(self) -> list[str]:
        """Names each leaf of `inputs()`, such as `state['w']`."""
        positions, keywords = self._dynamic()
        named = [(self._parameter(i), self.args[i]) for i in positions]
        named += [(name, self.kwargs[name]) for name in sorted(keywords)]
        return [name + path for name, value in named for path in leaves.paths(value)]

    def check_inputs(self) -> None:
        flat, structure = jax.tree.flatten(self.inputs())
        for i, leaf in enumerate(flat):
            if isinstance(leaf, jax.core.Tracer):
                problem = "is being traced. Assert outside jit, grad and vmap."
            elif isinstance(leaf, jax.Array) and leaf.is_deleted():
                problem = "was deleted, perhaps by donation. Assert before the call."
            else:
                continue
            raise Misuse(f"{self.input_names()[i]} {problem}")
        if not self.is_compiled:
            return
        wanted = jax.tree.leaves(self.function.args_info)
        wanted_structure = self.function.in_tree
        if wanted_structure != structure:
            raise Misuse(
                "the arguments are not those of the executable, which takes no static "
                f"ones: expected {wanted_structure}, got {structure}."
            )
        for i, (leaf, info) in enumerate(zip(flat, wanted, strict=True)):
            given = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
            if (given.shape, given.dtype) != (info.shape, info.dtype):
                raise Misuse(
                    f"{self.input_names()[i]} is {describe(given)}, but the executable "
                    f"was compiled for {describe(info)}."
                )

    def traced(self) -> Any:
        """Returns a stage that has `args_info` and `out_info`."""
        if self.is_compiled:
            return self.function
        with jax.disable_jit(False):
            return self.function.trace(*self.args, **self.kwargs)

    @contextlib.contextmanager
    def lowered(self) -> Iterator[jax.stages.Lowered]:
        """Gives a lowering that can be compiled, in the block, without an abort."""
        with jax.disable_jit(False), contextlib.ExitStack() as stack:
            lowered = self.traced().lower()
            if tiles.shows_tiles_to_cpu(lowered):
                stack.enter_context(tiles.tiles_as_labels())
                lowered = self.traced().lower()
            yield lowered

    def _dynamic(self) -> tuple[list[int], list[str]]:
        if self.is_compiled:
            return list(range(len(self.args))), list(self.kwargs)
        return dynamic_arguments(self.function, self.args, self.kwargs)

    def _parameter(self, position: int) -> str:
        with contextlib.suppress(ValueError, TypeError, IndexError):
            found = list(inspect.signature(self.function).parameters.values())[position]
            if found.kind in (found.POSITIONAL_ONLY, found.POSITIONAL_OR_KEYWORD):
                return found.name
        return f"args[{position}]"
