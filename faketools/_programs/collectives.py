"""`collectives_of`: lists the collectives of a program, the compiler's included."""

import collections
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from faketools._jax.compiled import callbacks, executables
from faketools._programs import communication, stages
from faketools._programs.communication import Collective
from faketools._programs.sources import operation_name
from faketools._util.text import array_name, bytes_text, listing


class Collectives(tuple[Collective, ...]):
    """A program's `Collective` records, in program order. It prints as a table.

    Example:
        >>> with faketools.fake_devices(2):
        ...     total = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")
        ...     found = faketools.collectives_of(total, np.ones((2, 8), "f"))
        >>> found.counts(), found.bytes_by_axes()
        ({'all_reduce': 1}, {('i',): 32})
    """

    __module__ = "faketools"

    __slots__ = ()

    def counts(self) -> dict[str, int]:
        """Returns how many there are of each kind, as `assert_collectives` takes."""
        return dict(collections.Counter(collective.kind for collective in self))

    def bytes_by_axes(self) -> dict[tuple[Hashable, ...] | None, int]:
        """Returns the bytes of one call of the program, for each value of `axes`.

        Every turn of a loop counts. A loop of unknown length counts as one turn.
        """
        totals = collections.Counter[tuple[Hashable, ...] | None]()
        for each in self:
            totals[each.axes] += each.bytes * (1 if each.runs is None else each.runs)
        return dict(totals)

    def __repr__(self) -> str:
        if not self:
            return "no collectives"
        lines = [("kind", "result", "bytes", "group", "source"), *rows(self)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, r, widths)).rstrip() for r in lines)


def collectives_of(program: object, *args: object, **kwargs: object) -> Collectives:
    """Lists the collectives in a program as it is after partitioning.

    Those that the compiler inserted are included. A collective in a loop is listed
    once, and so is an asynchronous start with its end.

    Args:
        program: A function from `jax.jit`, `jax.pmap` or a wrapper such as `nnx.jit`,
            which gets compiled but not run. Or its `Traced`, `Lowered` or `Compiled`.
        *args: The arguments of a call. `ShapeDtypeStruct`s can stand for arrays.
        **kwargs: Its keyword arguments.

    Returns:
        The records, in program order.

    Raises:
        TypeError: `program` is none of those.
        ValueError: It was lowered under a fake that runs it on one device, or has
            tiled layouts and was lowered for a CPU outside `fake_layouts`.
        NotImplementedError: It holds a collective that faketools does not know, such
            as a Pallas kernel's, or the backend does not show it.

    Example:
        >>> with faketools.fake_devices(2):
        ...     total = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")
        ...     print(faketools.collectives_of(total, np.ones((2, 8), "f")))
        kind        result    bytes  group  source
        all_reduce  f32[...8] 32 B   2      ... over 'i'
    """
    return read("collectives_of", program, args, kwargs).found


class Reading(NamedTuple):
    found: Collectives
    device_count: int
    mesh_axes: list[Hashable]


def read(
    caller: str,
    program: object,
    args: tuple[object, ...] = (),
    kwargs: Mapping[str, object] | None = None,
) -> Reading:
    """Does the work of `collectives_of`, with `caller`'s name in its errors."""
    compiled = stages.compiled_of(caller, program, args, kwargs)
    meshes = executables.mesh_shapes(compiled)
    on_cpu = executables.platform(compiled) == "cpu"
    try:
        if callbacks.interprets_remote_kernel(compiled):
            raise NotImplementedError(
                "it has a Pallas kernel that talks to other devices, in interpret "
                "mode, so the list would be incomplete"
            )
        modules = stages.modules_of(compiled)
        found = Collectives(
            collective
            for module in modules
            for collective in communication.find(module, meshes, on_cpu=on_cpu)
        )
    except (ValueError, NotImplementedError) as error:
        raise NotImplementedError(
            f"{caller} cannot list this program's collectives: {error}"
        ) from None
    axes = list(dict.fromkeys(axis for mesh in meshes for axis in mesh))
    return Reading(found, max(module.device_count for module in modules), axes)


def rows(
    found: Iterable[Collective], *, labelled: bool = False
) -> Iterator[tuple[str, ...]]:
    """Yields a table's cells. Without a heading they must be `labelled`."""
    for each in found:
        results = list(map(array_name, each.dtypes, each.shapes))
        origin = (
            os.path.basename(each.source or ""),
            operation_name(each.op_name),
            f"over {', '.join(map(repr, each.axes))}" if each.axes else "",
            "(in a loop)" if each.in_loop else "",
        )
        yield (
            each.kind,
            listing(results, 4),
            bytes_text(each.bytes) + (f" x {each.runs or '?'}" if each.in_loop else ""),
            f"{'groups of ' * labelled}{each.group_size or '?'}",
            " ".join(filter(None, origin)),
        )
