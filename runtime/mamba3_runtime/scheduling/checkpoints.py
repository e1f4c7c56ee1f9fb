"""The states that the prefix cache keeps: in free slots, then in host memory, and within one limit.

A checkpoint's slot belongs to whoever asks for one next. Decoding waits for a checkpoint's copy to the host
only if a queued generation needs that checkpoint. Any other is dropped instead.
"""

from __future__ import annotations

import logging
from collections import OrderedDict
from dataclasses import dataclass

from mamba3_runtime.bundle.snapshot import Parked
from mamba3_runtime.errors import PoolFullError, StreamError
from mamba3_runtime.scheduling.prefixes import ID_TYPE, Node, PrefixTree
from mamba3_runtime.scheduling.scores import PromptScores
from mamba3_runtime.streams.runtime import Runtime
from mamba3_runtime.streams.stream import Stream

_RECORD_BYTES, _ARRAY_BYTES = 4096, 256  # of Python objects: a checkpoint with its nodes, and each array
_GPU_HOST_TOKENS = 256  # a GPU feeds a shorter prefix again sooner than its state comes back from the host
_GPU_FREE_SLOTS = 8  # kept free by copies in the background, so that a burst of requests drops nothing
_log = logging.getLogger("mamba3_runtime")


@dataclass(eq=False)
class Checkpoint:
    state: Stream | Parked
    scores: PromptScores | None
    nbytes: int


class Checkpoints:
    """Checkpoints by the node of their prefix, which each of them holds."""

    def __init__(self, runtime: Runtime, tree: PrefixTree, limit: int) -> None:
        self._runtime, self._tree, self.limit = runtime, tree, limit
        manifest, on_gpu = runtime.manifest, runtime.device != "cpu"
        self.least_bytes = manifest.state_bytes + _RECORD_BYTES + _ARRAY_BYTES * len(manifest.state)
        self._host_tokens = _GPU_HOST_TOKENS if on_gpu else 0
        self._free_slots = min(_GPU_FREE_SLOTS, runtime.max_streams // 4) if on_gpu else 0
        self.all: OrderedDict[Node, Checkpoint] = OrderedDict()  # least recently used first
        self.in_slots: OrderedDict[Node, Stream] = OrderedDict()  # likewise
        self.nbytes = self.evictions = 0

    @property
    def crowded(self) -> bool:
        """Whether `tidy` has work to do."""
        return bool(self.in_slots) and self._runtime.free_slots < self._free_slots

    def is_wanted(self, node: Node) -> bool:
        """Whether a generation that is under way has yet to reach this prefix."""
        return node.holds > (node in self.all)

    def add(self, node: Node, stream: Stream, scores: PromptScores | None, wanted: bool) -> bool:
        """Keep a copy of a running stream's state, if there is room. Returns whether it was added."""
        if node in self.all or not (nbytes := self._reserve(node, scores)):
            return False
        try:
            if self.free_slot():
                self._insert(node, Checkpoint(stream.fork_aside(), scores, nbytes))
            elif self._may_copy(node, wanted):
                self._insert(node, Checkpoint(stream.copy_to_host(), scores, nbytes))
        except Exception as error:
            _report(error)
        return node in self.all

    def adopt(self, node: Node, stream: Stream) -> None:
        """Keep a finished stream where it is, which takes no copy, or close it."""
        if node in self.all:
            self.touch(node)
        elif nbytes := self._reserve(node, None):
            stream.set_aside()
            return self._insert(node, Checkpoint(stream, None, nbytes))
        stream.close()

    def prepare(self, node: Node) -> bool:
        """Start the copy that `load` needs, if any. Whether it would now hold up no other stream."""
        state = self.all[node].state
        return isinstance(state, Stream) or self._runtime.prepare_swap(state, False)

    def load(self, node: Node, stream: Stream) -> Checkpoint | None:
        """Give a new stream this state. If the state turns out to be lost, the stream stays at zero."""
        try:
            stream.assign((checkpoint := self.all[node]).state)
        except Exception as error:
            _report(error)
            self.evict(node)
            stream.reset()
            return None
        self.touch(node)
        return checkpoint

    def touch(self, node: Node) -> None:
        self.all.move_to_end(node)
        if node in self.in_slots:
            self.in_slots.move_to_end(node)

    def free_slot(self) -> bool:
        """If the runtime has no free slot, give up a checkpoint's. Returns whether it has one now."""
        while self.in_slots and not self._runtime.free_slots:
            node = self._first_unwanted() or next(iter(self.in_slots))
            self._move_to_host(node) if self._may_copy(node, self.is_wanted(node)) else self.evict(node)
        return bool(self._runtime.free_slots)

    def tidy(self) -> None:
        """Free one slot ahead of need, if that takes no waiting."""
        if node := self._first_unwanted():
            if node.depth < self._host_tokens:
                self.evict(node)
            elif self._may_copy(node, False):
                self._move_to_host(node)

    def evict(self, node: Node) -> None:
        self.evictions += 1
        self.discard(node)

    def discard(self, node: Node) -> None:
        if checkpoint := self.all.pop(node, None):
            self.nbytes -= checkpoint.nbytes
            if stream := self.in_slots.pop(node, None):
                stream.close()
            self._tree.release(node)

    def clear(self) -> None:
        while self.all:
            self.discard(next(iter(self.all)))

    def _reserve(self, node: Node, scores: PromptScores | None) -> int:
        """Make room for a checkpoint and return its size, or 0 if it exceeds the whole limit."""
        nbytes = self.least_bytes + node.depth * ID_TYPE.itemsize + (scores.nbytes if scores else 0)
        if nbytes > self.limit:
            return 0
        while self.nbytes + nbytes > self.limit:
            self.evict(next(iter(self.all)))
        return nbytes

    def _insert(self, node: Node, checkpoint: Checkpoint) -> None:
        if isinstance(stream := checkpoint.state, Stream):
            self.in_slots[node] = stream
        self.all[node] = checkpoint
        self.nbytes += checkpoint.nbytes
        node.holds += 1

    def _first_unwanted(self) -> Node | None:
        return next((node for node in self.in_slots if not self.is_wanted(node)), None)

    def _may_copy(self, node: Node, wanted: bool) -> bool:
        if node.depth < self._host_tokens:
            return False
        try:
            return wanted or self._runtime.prepare_swap(None, True)
        except StreamError:  # the runtime is closed, so the copy will fail and the state be dropped
            return True

    def _move_to_host(self, node: Node) -> None:
        try:
            self.all[node].state = self.in_slots[node].park()
            del self.in_slots[node]
        except Exception as error:
            _report(error)
            self.evict(node)


def _report(error: Exception) -> None:
    """The generation goes on without the checkpoint. Another user of the runtime may have taken the slot."""
    if not isinstance(error, PoolFullError | StreamError):
        _log.warning("the prefix cache could not copy a state: %r", error)
