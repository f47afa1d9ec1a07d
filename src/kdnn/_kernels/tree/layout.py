"""The tree in memory: flat arrays, with four binary levels of the k-d tree packed into each node.

Every leaf is at the same depth. A *child slot* is `node * WIDTH + lane` and describes one child. A *point slot* is
`leaf * WIDTH + lane` and holds one point.
"""

import sys

import numpy as np

from kdnn._kernels.compiler.decorators import MethodTuple, inline_function, jit_methods
from kdnn._kernels.protocols import Pointer, Vector
from kdnn._kernels.simd.memory import CACHE_LINE_BYTES, get_item_size, get_pointer, load, prefetch
from kdnn._kernels.simd.vector import WIDTH, convert, count_bits, to_bits

INF = np.inf
# Every bound is finite, so the infinities that fill empty lanes are never within one.
MAX_FLOAT = sys.float_info.max
NO_ID = 2**63 - 1
ROOT = 0
# Nodes are at least half full when they are made, and there are fewer than 2**31 points.
MAX_HEIGHT = 12
STACK_SIZE = MAX_HEIGHT * WIDTH
# The rows of a node's links.
CHILD, COUNT, MIN_ID, LINKS_PER_NODE = 0, WIDTH, 2 * WIDTH, 3 * WIDTH


@jit_methods
class TreeArrays(MethodTuple):
    coordinates: np.ndarray  # [leaf, axis, lane]; points fill the first lanes, and inf the rest
    ids: np.ndarray  # [leaf, lane]; NO_ID in empty lanes
    boxes: np.ndarray  # [node, axis, low or high, lane]; tight; (inf, -inf) in empty lanes
    links: np.ndarray  # [node, CHILD or COUNT or MIN_ID, lane]; a count of 0 marks an empty lane
    dimension_count: int
    height: int  # of the root; the children of nodes of height 1 are leaves

    def get_leaf(self, leaf: int) -> Pointer:
        return get_pointer(self.coordinates, leaf * self.dimension_count * WIDTH)

    def get_ids(self, leaf: int) -> Pointer:
        return get_pointer(self.ids, leaf * WIDTH)

    def get_boxes(self, node: int) -> Pointer:
        return get_pointer(self.boxes, node * self.dimension_count * 2 * WIDTH)

    def get_links(self, node: int) -> Pointer:
        return get_pointer(self.links, node * LINKS_PER_NODE)

    def prefetch_ids(self, leaf: int) -> None:
        prefetch(self.ids, leaf * WIDTH)
        prefetch(self.ids, leaf * WIDTH + WIDTH // 2)

    def prefetch_links(self, node: int, row: int) -> None:
        prefetch(self.get_links(node), row)
        prefetch(self.get_links(node), row + WIDTH // 2)

    def prefetch_leaf(self, leaf: int) -> None:
        """Fetch three axes. The processor's own prefetcher follows a longer leaf."""
        for line in range(3 * get_item_size(self.coordinates) // 4):
            prefetch(self.get_leaf(leaf), line * CACHE_LINE_BYTES // get_item_size(self.coordinates))

    def prefetch_node(self, node: int) -> None:
        self.prefetch_links(node, CHILD)
        for line in range(3 * get_item_size(self.boxes) // 2):
            prefetch(self.get_boxes(node), line * CACHE_LINE_BYTES // get_item_size(self.boxes))

    def get_unmasked_lanes(self, leaf: int, mask: np.ndarray) -> int:
        """Return the bits of the leaf's lanes that hold a point whose entry in `mask` is True."""
        ids, flags = self.get_ids(leaf), get_pointer(mask, 0)
        lanes = 0
        for lane in range(WIDTH):
            if ids[lane] < mask.size:
                lanes |= int(flags[ids[lane]]) << lane
        return lanes

    def get_point_lanes(self, leaf: int) -> int:
        return to_bits(load(self.get_ids(leaf), 0) < NO_ID)

    def get_leaf_size(self, leaf: int) -> int:
        return count_bits(self.get_point_lanes(leaf))

    def get_child_lanes(self, node: int) -> int:
        return to_bits(load(self.get_links(node), COUNT) > 0)


@inline_function
def load_box_sides(boxes: Pointer, axis: int) -> tuple[Vector, Vector]:
    """Return the low and the high sides of a node's boxes on one axis, as float64."""
    return convert(load(boxes, 2 * axis * WIDTH), np.float64), convert(load(boxes, (2 * axis + 1) * WIDTH), np.float64)
