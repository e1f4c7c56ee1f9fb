"""What changes one generation's logits before a token is chosen: bias, penalties, a schema's mask and min-p.

`Adjustment.apply` is the definition, and `mamba3_plugins/sampling/adjust.cu` gives the same bits.
The history is kept here, on the host, so it doesn't matter where the generation's state goes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mamba3_plugins.sampling import BARRED, ENTRY, LARGEST
from mamba3_runtime.text.schema import Schema


class Options(NamedTuple):
    """The defaults change nothing."""

    logit_bias: Mapping[int, float] = {}
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    least_gap: float = -np.inf  # min-p, as the lowest logit that is kept minus the highest
    schema: Schema | None = None


class Table:
    """An entry for each token whose logit changes. It notes its changes, for a copy on a GPU to follow."""

    def __init__(self) -> None:
        self._storage = np.empty(0, ENTRY)
        self._index: dict[int, int] = {}
        self._changed: set[int] = set()
        self._stamp: object = object()

    @property
    def entries(self) -> np.ndarray:
        return self._storage[: len(self._index)]

    def write(self, field: str, tokens: Sequence[int], values: Sequence[float] | float) -> None:
        """Set one field of these tokens' entries. No token may come twice."""
        index, count = self._index, len(self._index)
        if new := [token for token in tokens if token not in index]:
            if (end := count + len(new)) > len(self._storage):
                self._storage = np.resize(self._storage, max(end, 2 * count))
            self._storage[count:end] = 0, 0, 1, 0
            self._storage["token"][count:end] = new
            index.update(zip(new, range(count, end), strict=True))
        places = [index[token] for token in tokens]
        self._storage[field][places] = values
        self._changed.update(places)

    def changes(self, stamp: object) -> Collection[int]:
        """The entries that are out of date in the copy that has this stamp."""
        return self._changed if stamp is self._stamp else range(len(self._index))

    def stamp(self) -> object:
        """Note that a copy is now up to date, and return its stamp. Earlier stamps lapse."""
        self._changed, self._stamp = set(), object()
        return self._stamp


class Adjustment:
    """One generation's options and history."""

    def __init__(self, options: Options, stop_ids: Collection[int] = ()) -> None:
        self.options, self.table = options, Table()
        self.reply = options.schema.begin(stop_ids) if options.schema else None
        penalties = options.repetition_penalty - 1, options.frequency_penalty, options.presence_penalty
        self.has_history = any(penalties) or self.reply is not None
        self._seen: set[int] = set()
        self._counts: Counter[int] = Counter()
        self.table.write("bias", list(options.logit_bias), list(options.logit_bias.values()))

    def see(self, ids: Sequence[int] | np.ndarray) -> None:
        """Note tokens of the prompt, which only the repetition penalty counts. They may be given again."""
        if self.options.repetition_penalty == 1:
            return
        distinct = (
            np.flatnonzero(np.bincount(ids.astype(np.intp))).tolist() if type(ids) is np.ndarray else ids
        )
        if new := set(distinct) - self._seen:
            self._seen |= new
            self.table.write("repetition", list(new), self.options.repetition_penalty)

    def accept(self, token: int) -> None:
        """Note the token that was chosen."""
        self.see([token])
        frequency, presence = self.options.frequency_penalty, self.options.presence_penalty
        if frequency or presence:
            self._counts[token] += 1
            self.table.write("penalty", [token], frequency * self._counts[token] + presence)
        if self.reply:
            self.reply.accept(token)

    def apply(self, logits: np.ndarray) -> np.ndarray:
        """An adjusted copy of one row of finite float32 logits, without padding."""
        logits, entries = logits.copy(), self.table.entries
        with np.errstate(over="ignore", under="ignore"):
            x, repetition = logits[entries["token"]] + entries["bias"], entries["repetition"]
            x = np.where(x > 0, x / repetition, x * repetition) - entries["penalty"]
            logits[entries["token"]] = x.clip(-LARGEST, LARGEST)
            if self.reply:
                allowed = np.unpackbits(self.reply.mask(), count=len(logits), bitorder="little")
                logits = np.where(allowed.view(bool), logits, BARRED)
            if self.options.least_gap > -np.inf:
                logits = np.where(logits - logits.max() < np.float32(self.options.least_gap), BARRED, logits)
        return logits
