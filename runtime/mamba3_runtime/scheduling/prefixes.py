"""A radix tree of token ids, with one root for each key. Each operation is linear in the ids it is given.

A node exists only while it is held or two branches meet in it, so there are at most two for each hold.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from mamba3_runtime.streams.inputs import Ids

ID_TYPE = np.dtype(np.uint32)
MIN_GAIN = 4  # a state must save this many tokens more than the one before it, to be worth a cut and a copy
_MAX_SHARED = 8


class Node:
    """A prefix of `depth` ids. The last of them are its `edge`, and the rest are its parent's."""

    __slots__ = ("children", "depth", "edge", "holds", "key", "parent")

    def __init__(self, parent: Node | None, key: Hashable, edge: np.ndarray) -> None:
        self.parent, self.key, self.edge = parent, key, edge.copy()
        self.depth: int = len(edge) + (parent.depth if parent else 0)
        self.children: dict[Hashable, Node] = {}  # by the first id of their edges
        self.holds = 0

    def lineage(self) -> Iterator[Node]:
        """This node and those of its shorter prefixes, longest first."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent


class PrefixTree:
    def __init__(self) -> None:
        self.roots: dict[Hashable, Node] = {}

    def match(self, key: Hashable, ids: np.ndarray) -> int:
        """How many of the first `ids` are also the first of a held prefix."""
        node, depth = self.roots.get(key), 0
        while node and depth == node.depth < len(ids) and (node := node.children.get(int(ids[depth]))):
            depth += common_length(node.edge, ids[depth:])
        return depth

    def hold(self, key: Hashable, ids: np.ndarray) -> Node:
        """The node of these ids, of which there is at least one. It stays until it is released."""
        if (node := self.roots.get(key)) is None:
            node = self.roots[key] = Node(None, key, ids[:0])
        while len(rest := ids[node.depth :]):
            if (child := node.children.get(first := int(rest[0]))) is None:
                child = node.children[first] = Node(node, first, rest)
            elif (shared := common_length(child.edge, rest)) < len(child.edge):
                child = _split(child, shared)
            node = child
        node.holds += 1
        return node

    def release(self, node: Node) -> None:
        node.holds -= 1
        while not (node.holds or node.children):
            if node.parent is None:
                del self.roots[node.key]
                return
            del node.parent.children[node.key]
            node = node.parent
        if node.parent is not None and not node.holds and len(node.children) == 1:
            _, child = node.children.popitem()
            child.parent, child.key, child.edge = node.parent, node.key, np.append(node.edge, child.edge)
            node.parent.children[node.key] = child


def _split(node: Node, length: int) -> Node:
    """A new parent for the node, with the first `length` ids of its edge."""
    assert node.parent is not None
    upper = node.parent.children[node.key] = Node(node.parent, node.key, node.edge[:length])
    node.parent, node.key, node.edge = upper, int(node.edge[length]), node.edge[length:].copy()
    upper.children[node.key] = node
    return upper


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    differs = first[: len(second)] != second[: len(first)]
    return int(differs.argmax()) if differs.any() else len(differs)


def shared_prefixes(prompts: Sequence[Ids]) -> list[list[int]]:
    """For each prompt, the lengths at which others part from it: its `checkpoints`, if all are to be run."""
    arrays = [np.asarray(prompt, ID_TYPE) for prompt in prompts]
    order = sorted(range(len(arrays)), key=lambda index: arrays[index].tobytes())
    between = [common_length(arrays[a], arrays[b]) for a, b in pairwise(order)]
    found: list[set[int]] = [set() for _ in arrays]
    # In sorted order, two prompts share the least of what the neighbours between them share.
    for indices, lengths in ((order[1:], between), (order[-2::-1], between[::-1])):
        minima: list[int] = []
        for index, length in zip(indices, lengths, strict=True):
            while minima and minima[-1] >= length:
                minima.pop()
            minima.append(length)
            found[index].update(minima)
    return [_spaced(sorted(lengths))[-_MAX_SHARED:] for lengths in found]


def _spaced(lengths: list[int]) -> list[int]:
    kept = [0]
    for length in lengths:
        if length - kept[-1] >= MIN_GAIN:
            kept.append(length)
    return kept[1:]
