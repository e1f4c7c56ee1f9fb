"""A C++ host streams each layer of the golden models under graph capture. The rest of the model is torch."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from mamba3_model import Mamba3, Mamba3LM
from mamba3_model.ops.reference import scan_chunked
from mamba3_plugins.cuda import driver
from mamba3_plugins.pools import PlainLayout, RingLayout
from mamba3_plugins.scan import forward, routes
from mamba3_plugins.scan.shape import STATE_PARTS
from mamba3_plugins.tensorrt import node, program
from mamba3_plugins.tensorrt.fields import Layer
from tests import twin
from tests.kernels import SCAN_BOUND, TORCH_DTYPES, matrices_in
from tests.plugins.native.host import EACH_VERSION, HEADERS, NO_HEADERS, Host, tensors_of
from tests.plugins.shapes import SMALL
from tests.support import GOLDEN, LOGITS_BOUND, STATE_BOUND, error, expected

ON_GPU = pytest.param("gpu", marks=[pytest.mark.gpu, *[NO_HEADERS] * (not HEADERS)])
GUARD = np.full(256, 0xA5, np.uint8)


@pytest.fixture(scope="module", params=["core", *EACH_VERSION, ON_GPU])
def host(request, tmp_path_factory):
    on_gpu = request.param == "gpu"
    with Host(HEADERS[-1] if on_gpu else request.param, tmp_path_factory.mktemp("host"), on_gpu) as host:
        host.device = driver.current() if on_gpu else twin.Twin()
        yield host


def load(host, layer, best=True):
    """With the best route's code, as `mamba3 build` stores it, or the general route's."""
    route = routes.admitted(layer.shape, layer.dtype, host.device.target)[0 if best else -1]
    build = twin.built if isinstance(host.device, twin.Twin) else host.device.machine_code
    with ThreadPoolExecutor() as threads:
        list(threads.map(build, [*forward.kernels(route), node.COPY_STATE]))
    host.load(layer, program.encode(layer, route, host.device))


def raw(tensor):
    return tensor.contiguous().view(torch.uint8).numpy()


class Stream:
    """Rows of one layer, in one context. `form` is the pool's layout, or how state inputs meet outputs."""

    def __init__(self, host, context, layer, params, batch, form):
        self._host, self._context, self._layer, self._form, self._time = host, context, layer, form, None
        self._params = host.upload(raw(torch.cat([x.float().flatten() for x in params.values()])))
        self._layout = RingLayout(layer.shape) if form == "ring" else PlainLayout(layer.shape.state_spec)
        self._slots = np.arange(batch, dtype=np.int32) if layer.pool is None else np.int32([2, 0][:batch])
        self._sizes = [(batch if layer.pool is None else 3, *size) for size in self._layout.parts.values()]
        self._state, self._spare = (
            [host.upload(np.zeros(x, np.float32)) for x in self._sizes] for _ in range(2)
        )

    def set_input(self, proj):
        """A call of the last one's length replays its graph, unless the state changes places."""
        host, layer, (batch, time, _) = self._host, self._layer, proj.shape
        if time != self._time or self._form == "copied":
            self._time, self._proj = time, host.allocate(raw(proj).nbytes)
            self._shape = batch, time, layer.shape.inner * proj.itemsize
            self._out, lengths = host.allocate(np.prod(self._shape)), host.upload(np.int32([time] * batch))
            if layer.pool is None:
                before = self._state
                if self._form == "copied":
                    self._state, self._spare = self._spare, before
                rest = [lengths, *before, self._out, *self._state]
            else:
                table = np.int64([[0] * 6] * layer.pool + [[self._layout.tag, 3, *self._state]])
                rest = [host.upload(self._slots), lengths, host.upload(table), self._out]
            size = host.bind(self._context, tensors_of(layer, batch, time), [self._proj, self._params, *rest])
            host.set_workspace(self._context, workspace := host.allocate(size + len(GUARD)))
            self._guard = host.write(workspace + size, GUARD)
        host.write(self._proj, raw(proj))

    def output(self):
        assert (self._host.read(self._guard, len(GUARD), np.uint8) == GUARD).all(), (
            "the workspace was overrun"
        )
        return torch.from_numpy(self._host.read(self._out, self._shape, np.uint8)).view(
            TORCH_DTYPES[self._layer.dtype]
        )

    def feed(self, proj):
        self.set_input(proj)
        self._host.run(self._context)
        return self.output()

    def state(self):
        """After a call of several tokens, which leaves any rings empty."""
        parts = {
            x: self._host.read(at, size, np.float32)[self._slots]
            for x, at, size in zip(STATE_PARTS, self._state, self._sizes, strict=True)
        }
        if self._form == "ring":
            matrices = matrices_in(self._layout, torch.from_numpy(parts["ssm"]))
            parts["ssm"] = matrices.unflatten(-1, self._layer.shape.state["ssm"][1:])
        return parts


@pytest.mark.parametrize(
    ("case", "dtype", "form"),
    [
        ("siso", "bf16", "ring"),
        ("mimo", "bf16", "copied"),
        ("siso-groups-norm", "f32", "in place"),
        ("mimo-norm", "f32", "plain"),
        ("siso-softplus", "f16", "ring"),
    ],
)
@torch.no_grad()
def test_prefill_and_replayed_steps_match(host, case, dtype, form):
    want, a_activation = expected(case)
    model, states = Mamba3LM.from_pretrained(GOLDEN / case, torch.float32, a_activation), []

    def scan_in_host(index, mixer, out_proj, inputs):
        layer = Layer(model.config.layer_shape, dtype, index if form in ("ring", "plain") else None)
        load(host, layer, best=dtype == "bf16" or not isinstance(host.device, twin.Twin))
        params = {name: mixer.get_parameter(name) for name in layer.shape.parameters}
        stream = Stream(host, 0, layer, params, len(projs[-1]), form)
        pieces = projs[-1].to(TORCH_DTYPES[dtype]).split([134, *[1] * 10, 6], dim=1)
        out = torch.cat([stream.feed(piece) for piece in pieces], dim=1)
        states.append(stream.state())
        return out.float()

    projs = []
    for index, mixer in enumerate(x for x in model.modules() if isinstance(x, Mamba3)):
        mixer.in_proj.register_forward_hook(lambda module, inputs, output: projs.append(output))
        mixer.out_proj.register_forward_pre_hook(functools.partial(scan_in_host, index, mixer))
    logits = model(torch.tensor(want["input_ids"])).logits
    assert len(states) == model.config.n_layer
    assert error(logits, want["logits"]) < LOGITS_BOUND[dtype]
    for index, state in enumerate(states if dtype == "f32" else states[:1]):
        for name, part in state.items():
            assert error(part, want[f"state.{index}.{name}"], circle=name == "angle") < STATE_BOUND[dtype]


def test_contexts_on_threads_of_their_own_run_rows_that_are_split(host):
    generator, layer = torch.Generator().manual_seed(0), Layer(SMALL, "f32", 0)
    params = {
        name: 0.5 + 0.5 * torch.randn(size, generator=generator) for name, size in SMALL.parameters.items()
    }
    params["dt_bias"] -= 4
    load(host, layer)
    streams = [Stream(host, context, layer, params, 1, "ring") for context in range(4)]
    projs = [torch.randn(1, 262 + 9 * context, SMALL.width, generator=generator) for context in range(4)]
    route = routes.admitted(SMALL, "f32", host.device.target)[0]
    assert "summarise" in [x.name for x in node.plan(layer, route, host.device.target, 1, 260).kernels]
    outputs = []
    for piece in (np.s_[:, :-2], np.s_[:, -2:-1], np.s_[:, -1:]):
        for stream, proj in zip(streams, projs, strict=True):
            stream.set_input(proj[piece])
        host.run(*range(4))
        outputs.append([stream.output() for stream in streams])
    for proj, *pieces in zip(projs, *outputs, strict=True):
        assert (
            error(torch.cat(pieces, 1), scan_chunked(proj.double(), params, SMALL, None, None)[0])
            < SCAN_BOUND["f32"]
        )
