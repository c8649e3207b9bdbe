"""Where each layer's KV lies in a pool of equal blocks.

Layers are grouped into block tables, and one block holds a table's KV for `block_size` tokens.
The first table keeps every token. The others are for sliding-window layers, and keep the window.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from warmkv.engine.errors import StartupError
from warmkv.engine.models.spec import Attention, ModelSpec
from warmkv.engine.worker.devices import Device
from warmkv.kernels.interface import BlockShapes, Heads

MOST_WINDOW_TABLES = 7  # each is work for the host in every step
MOST_UNUSED_SHARE = 0.1  # of a short sequence's blocks, where the last table is not full
ALIGNMENT = 64  # elements


class Place(NamedTuple):
    table: int
    plane: int
    offsets: tuple[int, ...]  # of its keys and its values, in that plane's part of a block
    shapes: BlockShapes


class TableKind(NamedTuple):
    heads: Heads
    window: int | None


@dataclass(frozen=True)
class CacheFormat:
    """Where all layers have one shape, a plane has one layer of each table, and is contiguous."""

    planes: int
    block_size: int
    key_shape: tuple[int, ...]  # of one block in one plane
    value_shape: tuple[int, ...]
    dtype: torch.dtype
    places: tuple[Place | None, ...] = ()  # by layer; None for one that stores no KV
    kinds: tuple[TableKind, ...] = ()  # of the first table, and of any others

    @property
    def block_bytes(self) -> int:
        elements = math.prod(self.key_shape) + math.prod(self.value_shape)
        return self.planes * elements * self.dtype.itemsize

    @property
    def window_tables(self) -> int:
        return max((place.table for place in self.places if place), default=0)


def cache_format(
    spec: ModelSpec, device: Device, block_size: int, *, slides: bool = True
) -> CacheFormat:
    """Unless it `slides`, there is only the first table."""
    dtype = device.kv_dtype
    mixers = {index: it for index, it in enumerate(spec.mixers) if isinstance(it, Attention)}
    stored = {index: it for index, it in mixers.items() if it.kv_source is None}
    shapes = {
        i: device.kernels.block_shapes(it.heads, block_size, dtype) for i, it in stored.items()
    }
    full = [index for index, it in stored.items() if it.window is None]
    windowed = [index for index, it in stored.items() if it.window is not None]
    if len({it.heads for it in stored.values()}) == 1:
        saves = slides and (spec.window or 0) < spec.context_limit
        kept = _kept_in_full(len(full), len(windowed)) if saves else len(windowed)
        first = sorted(full + windowed[:kept])
        tables = [first, *_cut(windowed[kept:], len(first))]
        places = {
            layer: Place(table, plane, (0, 0), shapes[layer])
            for table, layers in enumerate(tables)
            for plane, layer in enumerate(layers)
        }
        planes, (key_shape, value_shape) = len(first), shapes[first[0]]
    elif slides:
        ratio = _elements(shapes[full[0]]) / _elements(shapes[windowed[0]])
        tables = [full, *_cut(windowed, max(round(len(full) * ratio), 1))]
        places, key_shape, value_shape = _side_by_side(tables, shapes)
        planes = 1
    else:
        raise StartupError("A draft model's layers must all have the same heads.")
    kinds = [TableKind(stored[tables[0][0]].heads, None)]
    kinds += [TableKind(stored[layers[0]].heads, spec.window) for layers in tables[1:2]]
    by_layer = tuple(map(places.get, range(spec.layers)))
    return CacheFormat(planes, block_size, key_shape, value_shape, dtype, by_layer, tuple(kinds))


def _kept_in_full(full: int, windowed: int) -> int:
    """The fewest windowed layers that must join the first table, so that the rest divide well."""

    def divides(kept: int) -> bool:
        size, rest = full + kept, windowed - kept
        is_few = rest <= MOST_WINDOW_TABLES * size
        return is_few and -rest % size <= MOST_UNUSED_SHARE * (full + windowed)

    return next(filter(divides, range(windowed + 1)))


def _side_by_side(
    tables: list[list[int]], shapes: dict[int, BlockShapes]
) -> tuple[dict[int, Place], tuple[int], tuple[int]]:
    """Layers of unlike shapes share one plane, which is as wide as its widest table."""
    places, widths = {}, []
    for table, layers in enumerate(tables):
        keys, values = (_aligned(math.prod(shape)) for shape in shapes[layers[0]])
        for index, layer in enumerate(layers):
            places[layer] = Place(table, 0, (index * keys, index * values), shapes[layer])
        widths.append((len(layers) * keys, len(layers) * values))
    return places, (max(keys for keys, _ in widths),), (max(values for _, values in widths),)


def _cut(layers: list[int], size: int) -> list[list[int]]:
    return [layers[start : start + size] for start in range(0, len(layers), size)]


def _elements(shapes: BlockShapes) -> int:
    return sum(map(math.prod, shapes))


def _aligned(elements: int) -> int:
    return -(-elements // ALIGNMENT) * ALIGNMENT
