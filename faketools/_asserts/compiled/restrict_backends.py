"""`restrict_backends`: refuses to compile for some platforms."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from faketools._errors import RestrictedBackendError
from faketools._jax.hooks.compiling import (
    Compilation,
    Compile,
    known_platforms,
    on_compile,
)
from faketools._util.arguments import one_or_several, platform_name
from faketools._util.shared_patch import SharedPatch
from faketools._util.text import brief


class _Restriction(NamedTuple):
    allowed: frozenset[str] | None
    forbidden: frozenset[str]


def _refuse(compile: Compile, compilation: Compilation) -> object:
    platform = compilation.devices[0].platform
    for allowed, forbidden in _RESTRICTIONS.settings():
        if platform in forbidden or (allowed is not None and platform not in allowed):
            raise RestrictedBackendError(
                f"restrict_backends forbids compiling for {platform} here. Compile "
                "this function before the block, or place its inputs elsewhere."
            )
    return compile(compilation)


_RESTRICTIONS: SharedPatch[_Restriction] = SharedPatch(lambda _: on_compile(_refuse))


def _platforms(name: str, given: Iterable[str] | str) -> frozenset[str]:
    platforms = frozenset(map(platform_name, one_or_several(given)))
    if unknown := platforms - known_platforms():
        raise ValueError(
            f"restrict_backends: {name} has {brief(sorted(unknown))}, but platforms "
            "have names such as 'cpu', 'gpu' and 'tpu'."
        )
    return platforms


@contextlib.contextmanager
def restrict_backends(
    *,
    allowed: Iterable[str] | str | None = None,
    forbidden: Iterable[str] | str | None = None,
) -> Iterator[None]:
    """Raises a RuntimeError if any thread compiles for a platform ruled out.

    What is already compiled still runs. Nested blocks all apply.

    Args:
        allowed: The only platform, or platforms, that may be compiled for.
        forbidden: A platform, or platforms, that may not.

    Returns:
        A context manager, which can also decorate a function.

    Raises:
        RestrictedBackendError: From the call that would compile.
        ValueError: A platform is unknown, or none is given.

    Example:
        >>> with faketools.restrict_backends(forbidden="tpu"):
        ...     x = jnp.ones(2)
    """
    if allowed is None and forbidden is None:
        raise ValueError("restrict_backends: give `allowed` or `forbidden`.")
    restriction = _Restriction(
        None if allowed is None else _platforms("allowed", allowed),
        _platforms("forbidden", () if forbidden is None else forbidden),
    )
    if both := restriction.forbidden.intersection(restriction.allowed or ()):
        raise ValueError(
            f"restrict_backends: {sorted(both)} is both allowed and forbidden."
        )
    with _RESTRICTIONS.on(restriction):
        yield
