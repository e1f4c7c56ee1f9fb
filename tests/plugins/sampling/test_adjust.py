"""The kernel that adjusts logits, driven as the back ends drive it, against the host's definition."""

from types import SimpleNamespace

import numpy as np
import pytest

from mamba3_plugins.cuda import compiler
from mamba3_plugins.cuda.queues import Queue
from mamba3_plugins.sampling import BARRED, adjust
from mamba3_runtime import Sampler
from mamba3_runtime.backends.adjuster import Adjuster
from tests.standin import cuda

ALL = {"repetition_penalty": 1.3, "frequency_penalty": 0.3, "presence_penalty": -0.7}


@pytest.fixture(params=["twin", pytest.param("gpu", marks=pytest.mark.gpu)])
def queue(request, monkeypatch):
    if request.param == "twin":
        cuda.install(monkeypatch)
    return Queue(0)


def adjusted(queue, adjuster, logits, slots, adjustments):
    memory = queue.allocate(logits.nbytes)
    queue.upload(memory.handle, logits)
    adjuster.run(queue, memory.handle, slots, adjustments)
    result = queue.download(memory.handle, logits.shape, np.float32)
    memory.release()
    return result


def masked(sampler, random, size):
    """In place of a schema: any mask at all, for a tokenizer with `size` ids."""
    bits = np.packbits(random.random(size) < 0.3, bitorder="little")
    sampler.adjustment.reply = SimpleNamespace(mask=lambda: bits, accept=lambda token: None)
    return sampler


@pytest.mark.parametrize(
    ("width", "vocab_size"), [(256, 250), (5008, 5003), pytest.param(128256, 128256, marks=pytest.mark.gpu)]
)
def test_it_gives_the_hosts_bits_as_histories_grow_and_change_slots(queue, width, vocab_size):
    if width > 10000 and queue.context == cuda.PRIMARY:
        pytest.skip("too slow on the twin")
    random, adjuster = np.random.default_rng(0), Adjuster(width, vocab_size)
    bias = {0: -100, 7: 0.1, vocab_size - 1: 100}
    samplers = [
        Sampler(),
        Sampler(**ALL, logit_bias=bias),
        Sampler(0.7, min_p=0.05),
        Sampler(repetition_penalty=1e300, min_p=1),
        masked(Sampler(**ALL), random, vocab_size),
        masked(Sampler(2, **ALL, min_p=0.2, logit_bias=bias), random, vocab_size - 70),
    ]
    slots = list(range(len(samplers)))
    for step in range(12):
        if step % 4 == 3:
            slots = random.permutation(slots).tolist()
        adjustments = {row: x.adjustment for row, x in enumerate(samplers) if x.adjustment}
        for adjustment in adjustments.values():
            adjustment.see(random.integers(vocab_size, size=vocab_size // 20))
        if step == 5:  # a row may sit a step out
            del adjustments[1]
        logits = random.normal(0, 3, (len(samplers), width)).astype(np.float32)
        logits[:, vocab_size:], logits[3, 1:3] = 200, (-3e38, 3e38)
        want = logits.copy()
        for row, adjustment in adjustments.items():
            want[row, :vocab_size] = adjustment.apply(logits[row, :vocab_size])
        got = adjusted(queue, adjuster, logits, slots, adjustments)
        np.testing.assert_array_equal(got.view(np.uint32), want.view(np.uint32))
        assert np.isfinite(got).all() and (got[2:] == BARRED).any(1).all()
        for adjustment in adjustments.values():
            adjustment.accept(int(random.integers(5, 9)))
    adjuster.close()


def test_it_hides_no_logit_that_is_not_finite(queue):
    random, adjuster = np.random.default_rng(0), Adjuster(256, 250)
    logits = np.zeros((3, 256), np.float32)
    logits[:, ::3] = [[np.nan], [np.inf], [-np.inf]]
    samplers = [masked(Sampler(**ALL, min_p=0.5).start(range(99)), random, 250) for _ in logits]
    got = adjusted(queue, adjuster, logits, [0, 1, 2], {i: x.adjustment for i, x in enumerate(samplers)})
    np.testing.assert_array_equal(got[:, ::3], logits[:, ::3])
    adjuster.close()


def test_a_step_uploads_as_much_after_a_long_history_as_after_a_short_one(queue, monkeypatch):
    adjuster, logits, uploads = Adjuster(5008, 5003), np.zeros((1, 5008), np.float32), []
    upload = queue.upload
    monkeypatch.setattr(queue, "upload", lambda at, array: uploads.append(array.nbytes) or upload(at, array))
    for length in (1, 4500):
        adjustment = Sampler(**ALL).start(range(length)).adjustment
        for token in (5000, 5001):
            adjusted(queue, adjuster, logits, [0], {0: adjustment})
            adjustment.accept(token)
    short_first, short_next, long_first, long_next = uploads[1::2]
    assert short_first == short_next == long_next < long_first
    adjuster.close()


@pytest.mark.parametrize("arch", [75, 120])
def test_it_compiles(arch):
    code, report = compiler.compile_kernel(*adjust(1, 128256, 128256).kernels, arch)
    assert code and "0 bytes spill stores" in report
