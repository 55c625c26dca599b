"""Recognises how a wrong value is related to the right one."""

from collections.abc import Callable, Iterator

import numpy as np
from jax.sharding import Mesh

from faketools._asserts.compare.rules import Values, widened
from faketools._equivalence.results import Leaf, index_of


@np.errstate(all="ignore")
def cause(got: Leaf, wanted: Leaf, mesh: Mesh | None) -> str:
    """Returns a sentence, or "" if nothing is to be seen."""
    a, b = widened(got.whole()), widened(wanted.whole())
    if a.dtype.kind not in "iuf":
        return ""
    scale = np.abs(b[np.isfinite(b)]).max(initial=0)
    tolerance = min(wanted.precision**0.6, 0.1)

    def is_right(x: Values, reference: Values = b) -> bool:
        return bool(np.allclose(x, reference, tolerance, tolerance * scale / 10))

    return next(_causes(got, a, b, mesh, is_right), "")


def _causes(
    got: Leaf, a: Values, b: Values, mesh: Mesh | None, is_right: Callable[..., bool]
) -> Iterator[str]:
    sizes = {repr(k): n for k, n in mesh.shape.items() if n > 1} if mesh else {}
    if mesh and any(len(copies) > 1 for copies in got.parts.values()):
        split = [i for i, size in enumerate(mesh.axis_sizes) if size > 1]
        for axes in *([i] for i in split), split:
            total, count = _sum_of_copies(got, mesh, axes)
            names = " and ".join(repr(mesh.axis_names[i]) for i in axes)
            for word, x, fix in (
                ("sum", total, "psum"),
                ("mean", total / count, "pmean"),
            ):
                if count > 1 and is_right(x):
                    yield (
                        f"The right result is the {word} of the copies over {names}: "
                        f"a {fix} is missing."
                    )
        yield "Devices hold different copies of it, though it is typed as replicated."
    if is_right(a):
        return
    factor = np.vdot(a.astype(float), b) / np.vdot(b.astype(float), b)
    for name, size in sizes.items():
        if is_right(a / size):
            yield (
                f"It is {size} times too large, the size of axis {name}: a psum too "
                "many, or one where a pmean belongs."
            )
        if is_right(a * size):
            yield (
                f"It is {size} times too small, the size of axis {name}: a psum is "
                "missing, or a pmean stands in its place."
            )
    if not a.any():
        yield "It is all zeros."
    if a.size > 1 and is_right(a / factor):
        yield f"It is {factor:.4g} times the right result."
    if is_right(np.sort(a, axis=None), np.sort(b, axis=None)):
        yield "It has the right elements in another order."


def _sum_of_copies(got: Leaf, mesh: Mesh, axes: list[int]) -> tuple[Values, int]:
    """Adds what the devices along `axes` hold of each part, and counts them."""
    positions = {device: where for where, device in np.ndenumerate(mesh.devices)}
    total, count = np.zeros(got.whole().shape), 0
    for region, copies in got.parts.items():
        first, count = positions[copies[0].devices[0]], 0
        for copy in copies:
            for where in map(positions.__getitem__, copy.devices):
                if all(n == first[i] for i, n in enumerate(where) if i not in axes):
                    total[index_of(region)] += widened(copy.value)
                    count += 1
    return total, count
