"""`assert_donated`: a step reuses the memory of its state."""

import collections
import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Unpack, cast

import jax
import jax.numpy as jnp
from jax.experimental.layout import Format, Layout
from jax.sharding import Sharding

from faketools._asserts.common import leaves
from faketools._asserts.common.assertion import Failure, Misuse, Options, assertion
from faketools._asserts.compiled.jitted_call import ARRAYS, Call
from faketools._asserts.placement.sharding_text import (
    layout_text,
    place_text,
    same_place,
    sharding_text,
)
from faketools._jax.compiled import buffers, executables, shared_buffers
from faketools._jax.compiled.layouts import stored_layout
from faketools._jax.releases import partitions
from faketools._jax.unknowns import Aspect
from faketools._programs.state_pairs import same_type, state_pairs
from faketools._util.arguments import is_integer, one_or_several
from faketools._util.text import brief, bytes_text, describe, table


@assertion
def assert_donated(
    jitted: Callable[..., object],
    *args: object,
    argnums: int | Sequence[int],
    **options: Unpack[Options],
) -> None:
    """Checks that a call would reuse the memory of some arguments for its results.

    Otherwise the old and the new state are both alive at the end of each step. Each
    leaf must be donated, and the compiler must have aliased it to a result. The
    function is compiled but not run, and no argument is deleted.

    Args:
        jitted: A function from `jax.jit`, `jax.pmap` or a wrapper such as `nnx.jit` or
            `eqx.filter_jit`, or its executable. Give it keyword arguments through
            `functools.partial`.
        *args: The arguments of a call. `ShapeDtypeStruct`s can stand for arrays.
        argnums: The positions in `args` of the state.
        **options: The options of every assertion.

    Raises:
        AssertionError: A leaf is not donated, is unused, returns in another type or
            sharding, shares its buffer with another argument, or is first copied to
            where the call takes it.
        MisuseError: One of those arguments is static or has no array.

    Example:
        >>> state = {"w": jnp.ones(256)}
        >>> def step(state):
        ...     return {"w": state["w"] + 1}
        >>> faketools.assert_donated(jax.jit(step, donate_argnums=0), state, argnums=0)
        >>> faketools.assert_donated(jax.jit(step), state, argnums=0)
        Traceback (most recent call last):
        AssertionError: assert_donated: 1 of 1 leaves are not reused, ...
    """
    positions = _positions(argnums, len(args))
    donation = Donation(jitted, args, {})
    bound = len(donation.call.args) - len(args)  # By a partial, or as `self`.
    chosen = [i for p in positions for i in _leaves_of(donation, bound + p, p)]
    losses = donation.losses(chosen)
    if not losses:
        return
    sizes = {i: donation.bytes_on_a_device(i) for i in losses}
    largest_first = sorted(losses, key=lambda i: -sizes[i])
    raise Failure(
        f"{len(losses)} of {len(chosen)} leaves are not reused, which costs "
        f"{bytes_text(sum(sizes.values()))} on each device",
        *donation.table({i: losses[i].text for i in largest_first}, sizes),
        *dict.fromkeys(losses[i].advice for i in largest_first),
    )


def _positions(argnums: object, count: int) -> list[int]:
    given = one_or_several(argnums)
    whole = [int(n) for n in given if is_integer(n) and -count <= n < count]
    if not given or len(whole) < len(given):
        raise Misuse(
            f"argnums must be one or more positions among the {count} arguments "
            f"given, got {brief(argnums)}."
        )
    return sorted({n % count for n in whole})


def _leaves_of(donation: "Donation", argument: int, shown_as: int) -> list[int]:
    call = donation.call
    passed = set(map(id, donation.given))
    for path, leaf in jax.tree.leaves_with_path(call.args[argument]):
        if isinstance(leaf, ARRAYS) and id(leaf) not in passed:
            raise Misuse(
                f"args[{shown_as}]{jax.tree_util.keystr(path)} does not reach jax.jit "
                "as it is, so its donation cannot be checked. Under fake_pmap, use "
                "fake_devices instead."
            )
    found = [i for i, origin in enumerate(call.origins) if origin.argument == argument]
    if not found:
        raise Misuse(
            f"argument {shown_as} is static or has no array, so it cannot be checked."
        )
    return found


class Loss(NamedTuple):
    """Why the buffer of a leaf is not reused, and what to do."""

    text: str
    advice: str


_FORGOTTEN = Loss("is not donated", "Name the argument in jax.jit's donate_argnums.")
_UNUSED = Loss(
    "is donated but never read",
    "jit drops an unused argument, and keeps its buffer. Pass keep_unused=True to "
    "jax.jit, or leave the argument out.",
)
_COPY_IT = "A buffer cannot be donated and used in one call. Copy it: jnp.copy(x)."
_PLACE_IT = "Put the state where the call takes it beforehand, with jax.device_put."
_RETURN_IT = "Return the state in the shape and dtype it came in."
_PIN_IT = "Give jax.jit the state's own shardings and layouts as out_shardings."


class Donation:
    """What becomes of the donated arguments of a call. Leaves are given by position."""

    def __init__(
        self, jitted: object, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> None:
        call = Call.of(jitted, args, kwargs)
        if call is None:
            raise Misuse(
                f"{brief(jitted)} is not from jax.jit, so nothing is donated that can "
                "be checked. Pass jax.jit(f, donate_argnums=...), or its executable."
            )
        call.check_inputs()
        self.call, stage = call, call.stage
        self.given: list[object] = jax.tree.leaves(call.inputs())
        self._infos = jax.tree.leaves(stage.args_info)
        self._results = jax.tree.leaves(stage.out_info)
        self.donated = [i for i, info in enumerate(self._infos) if info.donated]
        self.result_of = state_pairs(stage.args_info, stage.out_info)

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        if isinstance(self.call.stage, jax.stages.Compiled):
            return self.call.stage
        with warnings.catch_warnings():
            # JAX warns only of what the assertions report, with more to say.
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            with self.call.lowered() as lowered:
                return lowered.compile()

    def losses(self, chosen: Sequence[int]) -> dict[int, Loss]:
        """Returns, for each of these leaves whose buffer is not reused, the reason."""
        leaves.refuse_unknown(self.compiled, Aspect.SHARDING, Aspect.COMPILED)
        parameters = executables.used_arguments(self.compiled)
        used, _ = buffers.compiled_buffers(buffers.executable_of(self.compiled))
        reused = {i for i, number in parameters.items() if used[number].reused}
        twins = shared_buffers.sharing({i: self.given[i] for i in parameters})
        losses, left_out = {}, []
        for i in chosen:
            if isinstance(self.given[i], jax.Ref) or 0 in self._infos[i].shape:
                continue  # It is updated in place, or takes no memory.
            if not self._infos[i].donated:
                losses[i] = _FORGOTTEN
            elif i not in parameters:
                losses[i] = _UNUSED
            elif i in twins:
                twin = self.call.origins[twins[i]].name
                losses[i] = Loss(f"shares its buffer with {twin}", _COPY_IT)
            elif moved := self._moved_first(i):
                losses[i] = Loss(
                    f"is copied {moved} first, and only that copy is donated", _PLACE_IT
                )
            elif i not in reused:
                left_out.append(i)
        takers = [i for i in chosen if i in reused and i not in losses]
        return dict(sorted({**losses, **self._blamed(left_out, takers)}.items()))

    def _moved_first(self, i: int) -> str | None:
        """Says where the call copies an array, if it cannot take it as it lies."""
        leaf, taken = self.given[i], self.formats[0][i]
        if not isinstance(leaf, jax.Array):
            return None  # It takes no memory on a device before the call.
        sharding = cast(Sharding, taken.sharding)
        if not same_place(leaf.sharding, sharding, leaf.ndim):
            return f"to {place_text(sharding)}"
        own, wanted = stored_layout(leaf), cast(Layout | None, taken.layout)
        if own and wanted and own.major_to_minor != wanted.major_to_minor:
            return f"to {layout_text(wanted)}"
        return None

    def _blamed(self, left_out: list[int], reused: list[int]) -> dict[int, Loss]:
        """Says why the compiler has reused no buffer of the leaves `left_out`.

        It pairs buffers with results by size. So the fault may lie with a `reused` leaf
        that comes back changed, and has taken the result of one that does not.
        """
        changed = collections.defaultdict[int, list[int]](list)
        for i in reversed(reused) if left_out else ():
            if self._change(i):
                changed[self.bytes_on_a_device(i)].append(i)
        blamed = {}
        for i in left_out:
            rivals = changed[self.bytes_on_a_device(i)]
            culprit = rivals.pop() if rivals and not self._change(i) else i
            blamed[culprit] = self._change(culprit) or Loss(
                f"is not aliased to {self.result_name(i)}, or to any other",
                "Each result can take one buffer, of its own layout and memory. "
                "Donate only what the function returns.",
            )
        return blamed

    def _change(self, i: int) -> Loss | None:
        if text := self.retyped(i):
            return Loss(text, _RETURN_IT)
        before, after = self._shardings[0][i], self._shardings[1][self.result_of[i]]
        shape = self._infos[i].shape
        if (before.shard_shape(shape), before.memory_kind) == (
            after.shard_shape(shape),
            after.memory_kind,
        ):
            return None
        change = f"goes in {sharding_text(before)}, returns {sharding_text(after)}"
        return Loss(f"{change} as {self.result_name(i)}", _PIN_IT)

    def retyped(self, i: int) -> str | None:
        """Says so if a donated leaf does not come back in its shape and dtype."""
        if i not in self.result_of:
            return "no result is left that has this shape and dtype"
        result = self._results[self.result_of[i]]
        if same_type(self._infos[i], result):
            return None
        return f"returns as {describe(result)} in {self.result_name(i)}"

    def weakness_change(self, i: int) -> str | None:
        """Says so if only one of a leaf and its result has a weak type."""
        leaf, result = self.given[i], self._results[self.result_of[i]]
        before = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
        if bool(getattr(before, "weak_type", False)) == result.weak_type:
            return None
        change = "gains" if result.weak_type else "loses"
        return f"{change} a weak type in {self.result_name(i)}"

    def result_name(self, i: int) -> str:
        return f"result{self._result_paths[self.result_of[i]]}"

    def bytes_on_a_device(self, i: int) -> int:
        shape = self._infos[i].shape
        sharding = self._shardings[0][i] or getattr(self.given[i], "sharding", None)
        shape = sharding.shard_shape(shape) if sharding else shape
        return int(math.prod(shape) * self._infos[i].dtype.itemsize)

    def table(
        self, problems: Mapping[int, str], sizes: Mapping[int, int] | None = None
    ) -> list[str]:
        rows = (
            (
                self.call.origins[i].name,
                describe(self._infos[i]),
                bytes_text(sizes[i]) if sizes else "",
                text,
            )
            for i, text in problems.items()
        )
        return table(rows, len(problems))

    @functools.cached_property
    def _result_paths(self) -> list[str]:
        return leaves.paths(self.call.stage.out_info)

    @functools.cached_property
    def formats(self) -> tuple[list[Format], list[Format]]:
        """Those of the arguments, and of the results."""
        taken, returned = executables.formats(self.compiled)
        return (
            list(map(_as_passed, taken, self._infos)),
            list(map(_as_passed, returned, self._results)),
        )

    @functools.cached_property
    def _shardings(self) -> list[list[Sharding]]:
        """Those of the arguments, with None for an unused one, and of the results."""
        return [
            [cast(Sharding, each.sharding) for each in side] for side in self.formats
        ]


def _as_passed(stored: Format, value: jax.ShapeDtypeStruct) -> Format:
    """JAX 0.12 stores an array with a leading axis for each axis it is unreduced on."""
    layout, sharding = stored.layout, stored.sharding
    if not (isinstance(layout, Layout) and isinstance(sharding, jax.NamedSharding)):
        return stored
    extra = len(layout.major_to_minor) - len(value.shape)
    if extra <= 0 or jnp.issubdtype(value.dtype, jax.dtypes.extended):
        return stored
    parts = partitions(sharding.spec)
    spec = sharding.spec.update(partitions=parts[extra:], unreduced=set(parts[:extra]))
    order = tuple(axis - extra for axis in layout.major_to_minor if axis >= extra)
    return Format(layout.update(major_to_minor=order), sharding.update(spec=spec))
