"""Where an equation of a jaxpr comes from: the user's lines, the pass and the scope."""

from typing import NamedTuple

from faketools._jax import jaxprs
from faketools._jax.extend import source_info_util
from faketools._jax.names import private
from faketools._jax.tracing import JAX_FOLDER
from faketools._jax.types import Jaxpr, SourceInfo
from faketools._util.frames import is_users

_RECOMPUTED = "rematted_computation"  # The scope in which `jax.checkpoint` recomputes.


class Place(NamedTuple):
    # Each is `file:line in function`, and the innermost comes first.
    lines: tuple[str, ...] = ()
    scopes: tuple[str, ...] = ()
    transposed: bool = False
    turns: tuple[str, ...] = ()

    @classmethod
    def of(cls, source: SourceInfo) -> "Place":
        """A traceback ends where its jaxpr's trace began, so add that with `within`."""
        frames = private.user_frames(source.traceback)
        names = {kind: list[str]() for kind in ("Scope", "Transform")}
        for entry in source.name_stack.stack:
            names[type(entry).__name__].append(entry.name)
        return cls(
            tuple(
                f"{frame.file_name}:{frame.start_line} in "
                + frame.function_name.rpartition("<locals>.")[2]
                for frame in frames
                if is_users(frame.file_name)
            ),
            tuple(names["Scope"]),
            "transpose" in names["Transform"],
        )

    @classmethod
    def here(cls) -> "Place":
        return cls.of(source_info_util.current())

    def within(self, outer: "Place") -> "Place":
        return Place(
            self.lines + outer.lines,
            outer.scopes + self.scopes,
            outer.transposed or self.transposed,
            outer.turns + self.turns,
        )

    @property
    def line(self) -> str:
        return self.lines[0] if self.lines else "an unknown line"

    @property
    def is_recomputed(self) -> bool:
        return _RECOMPUTED in self.scopes

    @property
    def is_backward(self) -> bool:
        return self.transposed and not self.is_recomputed

    @property
    def scope(self) -> str:
        # The backward pass of a checkpoint repeats the scopes around it.
        names = dict.fromkeys(self.scopes) if self.transposed else self.scopes
        return "/".join(name for name in names if name != _RECOMPUTED)


def is_jaxs_own(jaxpr: Jaxpr) -> bool:
    """Whether this is a function such as `jnp.mean`, with no code of others inside.

    Its trace is shared by all its callers, so only the call has a line.
    """
    file = jaxpr.jaxpr.debug_info.func_filename or ""
    inner = (each for e in jaxpr.eqns for each in jaxprs.inner_jaxprs(e.params))
    return file.startswith(JAX_FOLDER) and all(map(is_jaxs_own, inner))
