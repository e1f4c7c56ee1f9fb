"""Which calls are replayed as CUDA graphs, and the sizes that they are padded to.

A call that is bound by the host's kernel launches is padded to a bucket, which shares one graph.
"""

from __future__ import annotations

import functools
import math
from collections import OrderedDict
from collections.abc import Hashable

from mamba3_runtime.bundle.engines import Size
from mamba3_runtime.bundle.manifest import LANGUAGE_MODEL, Manifest

SHORT_TIME, SHORT_TOKENS = 64, 1024  # calls this small cost little more when their padding doubles them
MAX_TOKENS = 4096
# Past this many values in the residual stream, a layer's products outlast its launches even on an H200.
_VALUES = 3 << 20
_LOGITS_BYTES = 64 << 20  # past this, copying them outlasts the launches
_REMEMBERED = 256


class Buckets:
    """The buckets of one model. Without `long_calls`, as on a CPU, only short calls are padded."""

    def __init__(self, manifest: Manifest, long_calls: bool = True) -> None:
        self._pads_time = manifest.kind == LANGUAGE_MODEL  # a module's head may read the last frame
        widest = max(math.prod(spec.shape) for spec in manifest.inputs + manifest.outputs)
        fit = _VALUES // (manifest.config.get("d_model", 1) if self._pads_time else widest)
        fit *= 3 if manifest.quantization else 1  # a long call then has more launches, to widen its weights
        self._max_tokens = min(max(fit, SHORT_TOKENS), MAX_TOKENS) if long_calls else 0
        self._max_logits = _LOGITS_BYTES // (4 * widest)
        self._seen: OrderedDict[Hashable, None] = OrderedDict()
        self.padded = functools.lru_cache(maxsize=4096)(self._padded)

    def _padded(self, size: Size) -> Size | None:
        """The size that this call shares with others, or None for a call that is not worth replaying."""
        if size.positions > size.time:
            return None
        if short := size.time <= SHORT_TIME:
            rows = _power_of_two(size.rows) if size.rows <= 8 else _rounded(size.rows, 8)
            time = _power_of_two(size.time)
        else:
            rows, time = _rounded(size.rows, 1), _rounded(size.time, 32)
        time = time if self._pads_time else size.time
        padded = Size(rows, time, 1 if size.positions == 1 else time)
        if short and rows * time <= SHORT_TOKENS:
            return padded
        fits = rows * time <= self._max_tokens and rows * padded.positions <= self._max_logits
        return padded if fits and 2 * rows * time <= 3 * size.rows * size.time else None

    def prompts(self) -> list[Size]:
        """Every bucket of one stream's last logits, largest first, so that later graphs reuse its memory."""
        times = {*range(1, SHORT_TIME + 1), *range(SHORT_TIME, self._max_tokens + 1, 32)}
        return sorted({size for time in times if (size := self.padded(Size(1, time, 1)))}, reverse=True)

    def is_due(self, size: Size, key: Hashable) -> bool:
        """Whether to capture a graph for this bucket now. A long one must have been asked for before."""
        if size.time <= SHORT_TIME or key in self._seen:
            self._seen.pop(key, None)
            return True
        self._seen[key] = None
        if len(self._seen) > _REMEMBERED:
            self._seen.popitem(last=False)
        return False


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _rounded(size: int, least_step: int) -> int:
    """Up to one of four sizes in each doubling."""
    step = max(least_step, _power_of_two(size) // 8)
    return -(-size // step) * step
