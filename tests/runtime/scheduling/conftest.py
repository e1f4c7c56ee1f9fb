import contextlib

import pytest

from mamba3_runtime import Scheduler
from mamba3_runtime.scheduling import policy, worker
from tests.runtime.serving import Tap, load


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def rig(stack, monkeypatch):
    """Makes a scheduler, with a tap on its back end. At the end, it must give every slot back."""
    monkeypatch.setattr(worker, "_SWAP_SECONDS", 60)  # or a busy machine would change the batches
    monkeypatch.setattr(policy, "_TURN_SECONDS", 600)

    def make(max_streams=4, **options):
        runtime = stack.enter_context(load(max_streams))
        scheduler = Scheduler(runtime, **options)

        @stack.callback
        def check():
            scheduler.close(cancel=True)
            assert scheduler.stats()[:4] == (0, 0, 0, 0)
            assert len([runtime.open() for _ in range(max_streams)]) == max_streams

        return scheduler, Tap(runtime)

    return make
