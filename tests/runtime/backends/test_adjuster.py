"""Every back end adjusts logits as the host does, and leaves a plain call as it was."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from mamba3_model.ops import gpu
from mamba3_plugins.cuda.driver import entered
from mamba3_runtime import Sampler, Schema
from mamba3_runtime.text.tokenizer import ByteTokenizer
from tests.runtime.targets import PLUGIN_TARGETS, VOCAB, Target, tokens
from tests.standin import cuda as standin


class Ascii(ByteTokenizer):
    size = 128


TOKENIZER = Ascii()
WORDS = {"type": "array", "items": {"type": "string", "maxLength": 2}, "minItems": 9}


def samplers():
    return [
        Sampler(2, seed=0, repetition_penalty=0.2, min_p=0.2, top_p=0.9),
        Sampler(seed=1),
        Sampler(0, frequency_penalty=1.5, presence_penalty=0.5, logit_bias={3: 6, 4: 6, VOCAB - 1: 6}),
        Sampler(seed=2, schema=Schema(WORDS, TOKENIZER), frequency_penalty=0.5),
    ]


def assert_as_on_the_host(runtime):
    streams, twins = ([runtime.open() for _ in range(4)] for _ in range(2))
    own, copies, rows = samplers(), samplers(), [tokens(length) for length in (20, 1, 3, 3)]
    runtime._backend.block_tokens = 16  # the first prompt is cut
    for step in range(6):
        got = runtime.sample(dict(zip(streams, rows, strict=True)), dict(zip(streams, own, strict=True)))
        logits = runtime.feed(dict(zip(twins, rows, strict=True)), last_only=True).values()
        if not step:
            copies = [copy.start(row) for copy, row in zip(copies, rows, strict=True)]
        want = [copy.choose(row[0], VOCAB) for row, copy in zip(logits, copies, strict=True)]
        assert list(got.values()) == want
        rows = [[token] for token in want]
        if step == 2:  # each comes back in another's slot
            streams, twins = ([*map(runtime.resume, [x.park() for x in both])] for both in (streams, twins))


def test_a_mixed_batch_gets_the_hosts_tokens(runtime):
    assert_as_on_the_host(runtime)


@contextlib.contextmanager
def launches_noted(monkeypatch):
    names, launch = [], standin.TWIN.launch
    with monkeypatch.context() as patch:
        patch.setattr(
            standin.TWIN, "launch", lambda x, *args: names.append(x.kernel.name) or launch(x, *args)
        )
        yield names


def assert_one_more_kernel(runtime, monkeypatch):
    plain, picking = Sampler(repetition_penalty=1.0, logit_bias={}), ["block_maxima", "weights", "pick"]
    with runtime.open() as stream:
        for sampler, want in ((plain, picking), (Sampler(min_p=0.1), ["adjust", *picking]), (plain, picking)):
            runtime.sample({stream: [1]}, {stream: sampler})  # captures its graph
            with launches_noted(monkeypatch) as names:
                runtime.sample({stream: [1]}, {stream: sampler})
            assert [name for name in names if name != "copy_bytes"] == want


@pytest.mark.parametrize("target", PLUGIN_TARGETS[:1])
def test_tensorrt_launches_one_more_kernel_only_when_asked_and_frees_its_memory(target, cuda, monkeypatch):
    with target.load() as runtime:
        assert_one_more_kernel(runtime, monkeypatch)
    assert not cuda.allocated


def test_the_gpu_path_of_torch_on_the_twin(monkeypatch):
    """The reference model gives the logits, and the sampling kernels wait in the stand-in's stream."""
    driver = standin.install(monkeypatch)
    with Target("torch", "cpu").load() as runtime, entered(standin.PRIMARY):
        backend, run, empty, held = runtime._backend, gpu.run, gpu.empty, []
        stream = SimpleNamespace(cuda_stream=0, synchronize=driver.drain)
        monkeypatch.setattr(backend, "_on_gpu", True)
        monkeypatch.setattr(backend, "_inference", torch.no_grad)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
        # The reference must not find a GPU, and the workspace must outlive the queued launches.
        kernels = SimpleNamespace(
            device_of=lambda x: standin.TWIN, run=lambda *a, **k: held.append(k) or run(*a, **k)
        )
        monkeypatch.setattr("mamba3_runtime.backends.pytorch.language.gpu", kernels)
        monkeypatch.setattr(gpu, "empty", lambda *args: held.append(empty(*args)) or held[-1])
        assert_one_more_kernel(runtime, monkeypatch)
        assert_as_on_the_host(runtime)
    assert not driver.allocated
