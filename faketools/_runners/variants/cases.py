"""`params_product`: the cases of a parameterized test."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from faketools._util.arguments import check_booleans


def params_product(
    *params_lists: Iterable[Sequence[object]], named: bool = False
) -> list[tuple[Any, ...]]:
    """Returns each way to pick one tuple from every list, joined into one tuple.

    Args:
        *params_lists: Lists of tuples of arguments.
        named: Each tuple starts with a name, as for `named_parameters`. The names
            are joined with underscores.

    Returns:
        The cases, for absl's `parameters` or `named_parameters`.

    Raises:
        TypeError: A case is not a tuple, or has no name though `named` is set.

    Example:
        >>> sizes, types = [("small", 2), ("large", 9)], [("int", int)]
        >>> faketools.params_product(sizes, types, named=True)
        [('small_int', 2, <class 'int'>), ('large_int', 9, <class 'int'>)]
    """
    check_booleans("params_product", named=named)
    lists = [list(each) for each in params_lists]
    for case in itertools.chain(*lists):
        if not isinstance(case, tuple | list):
            raise TypeError(
                f"params_product: each case must be a tuple, such as ({case!r},), "
                f"got {case!r}."
            )
        if named and not (case and isinstance(case[0], str)):
            raise TypeError(
                f"params_product: a named case starts with its name, got {case!r}."
            )

    def joined(cases: Sequence[Sequence[object]]) -> tuple[object, ...]:
        if not named:
            return tuple(itertools.chain(*cases))
        name = "_".join(str(case[0]) for case in cases)
        return name, *itertools.chain(*(case[1:] for case in cases))

    return [joined(cases) for cases in itertools.product(*lists)]
