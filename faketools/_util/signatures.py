"""Reads the signature of a user's function without evaluating its annotations."""

import inspect
import sys
from collections.abc import Callable

if sys.version_info >= (3, 14):
    from annotationlib import Format


def signature_of(
    function: Callable[..., object], *, follow_wrapped: bool = True
) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        # An annotation is evaluated when it is read, and may name something that
        # exists only for type checkers, or not yet.
        return inspect.signature(
            function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF
        )
    return inspect.signature(function, follow_wrapped=follow_wrapped)
