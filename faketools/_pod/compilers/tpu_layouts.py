"""Lays arrays out as a TPU does, for a dry run that has only the CPU's compiler.

The tiles are those in "Examples of tiling formats", at openxla.org/xla/tiled_layout. It
gives none for scalars and vectors, so those are not padded here.
"""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from faketools._jax.compiled.types import Module
from faketools._jax.names import private
from faketools._programs import hlo

_LANES, _SUBLANES, _WORD_BITS = 128, 8, 32
_SHAPE = re.compile(r"([a-z]\w*)\[([\d,]*)\]")
_GIVEN = re.compile(r"\{([\d,]*)(?::T((?:\([\d,]+\))+))?")

_Tiles = tuple[tuple[int, ...], ...]


class TiledLayout(NamedTuple):
    """Answers as the layout objects of jaxlib do, which Python cannot construct."""

    major_to_minor: tuple[int, ...]
    tiles: _Tiles
    bits: int

    def _xla_layout(self) -> Self:
        return self

    def minor_to_major(self) -> tuple[int, ...]:
        return self.major_to_minor[::-1]

    def tiling(self) -> _Tiles:
        return self.tiles

    def element_size_in_bits(self) -> int:
        return self.bits if self.bits < 8 else 0


def default(shape: Sequence[int], bits: int) -> TiledLayout:
    """A TPU tiles the two axes that need the least padding; in a tie, the last two."""
    axes = range(len(shape))

    def padded(pair: tuple[int, int]) -> int:
        sizes = list(shape)
        for axis, tile in zip(pair, _tiles(shape[pair[0]], bits)[0], strict=True):
            sizes[axis] += -sizes[axis] % tile
        return math.prod(sizes)

    pairs = [(second, last) for last, second in itertools.permutations(axes[::-1], 2)]
    minor = min(pairs, key=padded, default=())
    return _in_order(shape, (*(a for a in axes if a not in minor), *minor), bits)


def _in_order(shape: Sequence[int], order: tuple[int, ...], bits: int) -> TiledLayout:
    return TiledLayout(order, _tiles(shape[order[-2]], bits) if order[1:] else (), bits)


def _tiles(rows: int, bits: int) -> _Tiles:
    """Narrow elements of neighbouring rows share a word, which is a second tile."""
    packed = max(_WORD_BITS // bits, 1)
    height = max(2 if rows <= 2 else 4 if rows <= 4 else _SUBLANES, packed)
    return ((height, _LANES), (packed, 1))[: 1 + (packed > 1)]


def of_program(
    module: Module, hlo_text: str
) -> tuple[list[TiledLayout], list[TiledLayout]]:
    """Returns the layouts of a partitioned program's arguments and of its results."""
    signature = hlo_text.partition("\n")[0].partition("entry_computation_layout=")[2]
    arguments, _, results = signature.partition("->")
    main = private.ir.SymbolTable(module.operation)["main"]
    attributes = {name: main.attributes[name] for name in main.attributes}

    def layouts(side: str, shapes: str) -> Iterator[TiledLayout]:
        modes = {
            index: own["mhlo.layout_mode"].value
            for index, own in enumerate(attributes.get(side, ()))
            if "mhlo.layout_mode" in own
        }
        for index, (dtype, sizes) in enumerate(_SHAPE.findall(shapes)):
            mode = modes.get(index, "default")
            array = hlo.Array(dtype, _numbers(sizes))
            yield _as_asked(mode, array.shape, array.bits)

    return list(layouts("arg_attrs", arguments)), list(layouts("res_attrs", results))


def _as_asked(mode: str, shape: tuple[int, ...], bits: int) -> TiledLayout:
    """`mode` is `default`, `auto`, or a layout such as `{1,0:T(8,128)}`."""
    if not (given := _GIVEN.match(mode)):
        return default(shape, bits)
    layout = _in_order(shape, _numbers(given[1])[::-1], bits)
    if given[2]:
        return layout._replace(tiles=tuple(map(_numbers, given[2].split(")("))))
    return layout


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))
