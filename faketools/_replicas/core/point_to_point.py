"""What `psend` and `precv` mean: together, a `ppermute`.

A `precv` belongs to the oldest `psend` with the same axes and pairs that has not been
received. A replica that is no destination gets zeros.
"""

import warnings
from collections.abc import Hashable, Sequence

import jax

from faketools._errors import CollectiveMismatchError
from faketools._jax import meshes
from faketools._jax.types import Aval
from faketools._replicas.core import collectives

Route = tuple[tuple[Hashable, ...], frozenset[tuple[int, int]]]


def route(params: collectives.Params) -> Route:
    """Returns what a `psend` and its `precv` have in common."""
    return collectives.axis_names(params), frozenset(params["perm"])


def longest_chain(perm: Sequence[tuple[int, int]]) -> int | None:
    """Returns the most hops that data can take along `perm`, or None for a cycle."""
    following, lengths = dict(perm), [0]
    for replica in set(following) - set(following.values()):
        lengths.append(0)
        while replica in following:
            replica = following.pop(replica)
            lengths[-1] += 1
    return None if following else max(lengths)


def check_pair(params: collectives.Params, sent: Aval, where: str) -> None:
    """Checks a `precv`, which is at `where`, against the type that was sent to it."""
    wanted, sent = params["out_shape"], meshes.of_array(sent)
    if (wanted.shape, wanted.dtype) != (sent.shape, sent.dtype):
        raise CollectiveMismatchError(
            f"precv at {where} expects {wanted.str_short(True)}, but its psend sends "
            f"{jax.core.ShapedArray(sent.shape, sent.dtype).str_short(True)}."
        )
    if longest_chain(params["perm"]) is None:
        warnings.warn(
            f"precv at {where}: the pairs form a cycle, which XLA refuses on GPUs. "
            "Send the pair that closes the cycle with a psend of its own.",
            stacklevel=2,
        )


def unmatched(name: str, params: collectives.Params, where: str) -> Exception:
    """Returns the error for a `psend` that has no `precv`, or the reverse."""
    other, peers = ("precv", 1) if name == "psend" else ("psend", 0)
    pairs = params["perm"]
    stuck = (
        f"replica {pairs[0][1 - peers]} would wait for replica {pairs[0][peers]}: "
        if pairs
        else ""
    )
    return CollectiveMismatchError(
        f"{stuck}{name} at {where} has no {other} with the same axis_name and perm. "
        "Both must be in the same map, and in the same turn of a loop or branch of a "
        "cond."
    )
