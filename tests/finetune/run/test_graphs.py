import contextlib
import gc
from unittest import mock

import torch

from mamba3_finetune.run.graphs import Graphed


def test_each_call_works_once_and_nothing_is_collected_during_a_capture(monkeypatch):
    """An earlier trainer's graphs wait for the collector, and freeing one spoils a capture."""
    done, captures = [], []

    def work(x):
        if captures:
            assert not gc.isenabled()
            captures[0].replay = lambda: done.append(x.tolist())
        else:
            done.append(x.tolist())

    @contextlib.contextmanager
    def capture(graph, *_):
        captures.append(graph)
        yield
        captures.clear()

    monkeypatch.setattr(torch, "cuda", mock.MagicMock(CUDAGraph=mock.Mock, graph=capture))
    graphed = Graphed(work, torch.device("cpu"))
    calls = [[1], [2], [3, 4], [5], [6, 7], [8, 9]]
    for values in calls:
        graphed(torch.tensor(values))
    assert done == calls and len(graphed.graphs) == 2
