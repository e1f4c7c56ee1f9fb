"""Modules with convolutions, recurrent layers and other state over time, held to their own `forward`."""

import asyncio
import json
import multiprocessing
import re
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mamba3_export import build, export, load_weights, save_weights, verify
from mamba3_finetune import add_lora, save_adapter
from mamba3_plugins.native.cpu.library import SWITCH
from mamba3_runtime import Runtime, Scheduler
from tests import standin
from tests.kernels import Bench
from tests.modules import causal, zoo
from tests.modules.causal import Net, assert_streams, offline
from tests.support import ROOT, error

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
BUNDLES = [
    "denoiser",
    *(pytest.param(name, marks=pytest.mark.large) for name in ("spotter", *causal.SPELLINGS)),
]


def live(name, device="cpu"):
    module = causal.make(name).to(device)
    return Runtime.from_module(module, max_streams=4, **causal.options(module))


@pytest.fixture(scope="module")
def denoiser():
    with Runtime.load(causal.bundle("denoiser"), max_streams=4, device="cpu") as runtime:
        yield causal.make("denoiser"), runtime


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", [*causal.RICH, *causal.SPELLINGS])
def test_a_live_module(name, device):
    assert_streams(causal.make(name), live(name, device))


@pytest.mark.parametrize(
    "way", [pytest.param("twin", marks=pytest.mark.large), pytest.param("gpu", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("name", causal.RICH)
def test_hop_by_hop_in_a_cuda_graph(name, way, monkeypatch):
    monkeypatch.setenv("MAMBA3_ROUTE", "general")
    if way == "twin":
        Bench(way, monkeypatch)
    module, runtime = causal.make(name), live(name, "cuda" if way == "gpu" else "cpu")
    hop = runtime.manifest.framing.hop
    x, stream = module.example(1, 12 * hop)[0].numpy(), runtime.open()
    pieces = [*(stream.feed({"x": piece}) for piece in np.split(x, 12, -1)), stream.flush()]
    spec = runtime.outputs[0]
    got = np.concatenate([piece[spec.name] for piece in pieces], spec.time_axis - 1)
    assert error(got, offline(module, x)[spec.name]) < 1e-4
    assert runtime._backend._recordings, "nothing was replayed"


@pytest.mark.parametrize("name", BUNDLES)
def test_a_bundle_on_onnx_runtime(name, monkeypatch):
    module, kernels = causal.make(name), Runtime.load(causal.bundle(name), device="cpu")
    monkeypatch.setenv(SWITCH, "0")
    standard = Runtime.load(causal.bundle(name), device="cpu")
    assert_streams(module, kernels, restore_on=standard)
    assert_streams(module, standard, 1, restore_on=live(name))


@pytest.mark.parametrize("library", ["tensorrt", pytest.param("tensorrt_rtx", marks=pytest.mark.large)])
@pytest.mark.parametrize("name", BUNDLES)
def test_an_engine(name, library, tmp_path, monkeypatch):
    monkeypatch.setenv("MAMBA3_ROUTE", "general")
    path = shutil.copytree(causal.bundle(name), tmp_path / name)
    standin.install(monkeypatch, "twin", library)
    if library == "tensorrt":  # the twin is slow at the limits
        monkeypatch.setattr("mamba3_export.tensorrt.engine.fault_at_limits", lambda *_: "")
    limits = {"max_batch": 2, "prefill_batch": 2, "prefill_tokens": 48}
    build(path, **limits, rtx=library == "tensorrt_rtx", timing_cache=tmp_path / "timings")
    with Runtime.load(path, "tensorrt", 4) as runtime:
        assert_streams(causal.make(name), runtime)


@pytest.mark.large
@pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="needs tensorrt-rtx-cu13")
@pytest.mark.parametrize("name", [*causal.RICH, *causal.SPELLINGS])
@pytest.mark.parametrize("check", ["standard", "cut"])
def test_the_real_builder(check, name, tmp_path):
    command = [
        sys.executable,
        ROOT / "tests/export/tensorrt/with_rtx.py",
        check,
        tmp_path,
        causal.bundle(name),
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "passed " in result.stdout, result.stderr


def test_the_bundle_states_rate_and_delay_and_keeps_to_them(denoiser):
    module, runtime = denoiser
    (spec,), x = runtime.outputs, module.example(1, 90)[0].numpy()
    assert (spec.rate, spec.axes, spec.delay) == (None, (1, -1), 26)
    with runtime.open() as stream:
        counts = np.cumsum([stream.feed(x[:, at : at + 1]).shape[1] for at in range(90)])
        assert max(np.arange(1, 91) - counts) == spec.delay
        assert counts[-1] + stream.flush().shape[1] == 90 and stream.length == 0
        assert stream.flush().shape == (1, 0)
        again = np.concatenate([stream.feed(x), stream.flush()], 1)
    assert error(again, offline(module, x)["output"]) < 1e-4


def test_a_causal_module_gives_each_frame_as_soon_as_it_is_complete():
    module, stream = causal.make("valid"), live("valid").open()
    x, count = module.example(1, 30)[0].numpy(), 0
    for time in range(1, 31):
        count += stream.feed(x[:, time - 1 : time]).shape[1]
        assert count == (offline(module, x[:, :time])["output"].shape[1] if time >= 5 else 0)


def test_a_running_mean_is_the_result_so_far():
    module, stream = causal.make("spotter"), live("spotter").open()
    x = module.example(1, 90)[0].numpy()
    assert not stream.feed({"x": x[:23]})["verdict"].any()
    for end in (24, 25, 70, 71, 90):
        got = stream.feed({"x": x[stream.length : end]})
        assert error(got["verdict"], offline(module, x[:end])["verdict"]) < 1e-4


def test_attention_pooling_is_the_result_so_far():
    module, stream = causal.make("queried"), live("queried").open()
    x = module.example(1, 70)[0].numpy()
    for end in (1, 2, 40, 70):
        got = stream.feed({"x": x[stream.length : end]})
        assert max(error(got[name], want) for name, want in offline(module, x[:end]).items()) < 1e-4


def test_a_result_over_all_of_time_states_its_delay():
    assert [spec.delay for spec in live("attentive").outputs] == [1] * 4
    assert [spec.delay for spec in live("queried").outputs] == [0] * 2
    assert [spec.delay for spec in live("contracted").outputs] == [0] * 4  # its convolution has no padding
    assert live("prefixed").outputs[1].delay >= 6  # three tokens, at a stride of 2


def test_a_live_module_follows_a_token_that_started_as_zeros():
    def function(m, x):
        return m.mixer(torch.cat([m.token.expand(x.shape[0], -1, -1), x], 1))[:, 1:]

    torch.manual_seed(0)
    module = Net(function, (-1, 8), token=nn.Parameter(torch.zeros(1, 1, 8)))
    runtime = Runtime.from_module(module, module.example(1, 20))
    nn.init.normal_(module.token)
    assert_streams(module, runtime)


def test_a_token_after_the_sequence_is_named():
    def function(m, x):
        return m.mixer(torch.cat([x, m.token.expand(x.shape[0], -1, -1)], 1))[:, -1]

    module = Net(function, (-1, 8), token=nn.Parameter(torch.ones(1, 1, 8)))
    with pytest.raises(ValueError, match="a token after the sequence"):
        Runtime.from_module(module, module.example(1, 20))


def gated(branch):
    torch.manual_seed(0)
    return Net(lambda m, x: m.mixer(x + m.gate * branch(x)), (-1, 8), gate=nn.Parameter(torch.zeros(8)))


def test_a_live_module_follows_a_branch_that_started_switched_off():
    module = gated(lambda x: F.pad(x, (0, 0, 1, -1)))
    runtime = Runtime.from_module(module, module.example(1, 20))
    assert not module.gate.any()
    nn.init.normal_(module.gate)
    assert_streams(module, runtime)


def test_a_live_module_warns_of_a_branch_that_will_not_stream_once_trained():
    module = gated(lambda x: x.flip(1))
    with pytest.warns(UserWarning, match="once training changes 'gate'.*flip over time"):
        Runtime.from_module(module, module.example(1, 20))


def test_an_input_for_each_call_as_the_first_token():
    class Conditioned(Net):
        def forward(self, x, goal):
            return self.mixer(torch.cat([goal[:, None], x], 1))

    torch.manual_seed(0)
    module, x, goals = Conditioned(None), torch.randn(2, 20, 8), torch.randn(2, 8)
    runtime = Runtime.from_module(module, (x, goals))
    streams = runtime.open(), runtime.open()
    pieces = [runtime.feed_stacked(streams, {"x": part, "goal": goals})["output"] for part in x.split(7, 1)]
    pieces.append(np.stack([stream.flush()["output"] for stream in streams]))
    assert error(np.concatenate(pieces, 1), module(x, goals).detach()) < 1e-4


def test_only_a_bundle_with_framing_has_the_new_format():
    paths = causal.bundle("denoiser"), zoo.bundle("policy")
    assert [json.loads((path / "manifest.json").read_text())["format_version"] for path in paths] == [2, 1]


def test_a_bundle_is_verified_and_gives_its_weights_back():
    assert "failed" not in {verdict.status for verdict in verify(causal.bundle("denoiser"))}
    module = causal.make("denoiser")
    module.up.weight.data.zero_()
    load_weights(module, causal.bundle("denoiser"))
    assert module.up.weight.equal(causal.make("denoiser").up.weight)


def test_a_reload_within_a_hop_keeps_the_frames_that_wait(tmp_path):
    old, new = causal.make("denoiser"), causal.make("denoiser")
    new.up.bias.data += 1  # nothing before the overlap-add depends on it
    save_weights(new, causal.bundle("denoiser"), tmp_path / "new")
    x = old.example(1, 150)[0].numpy()
    before, after = (offline(module, x)["output"] for module in (old, new))
    with Runtime.load(causal.bundle("denoiser"), max_streams=2, device="cpu") as runtime:
        stream = runtime.open()
        first = stream.feed(x[:, :61])
        runtime.reload(tmp_path / "new", keep_state=True)
        rest, count = np.concatenate([stream.feed(x[:, 61:]), stream.flush()], 1), first.shape[1]
        assert error(first, before[:, :count]) < 1e-4 < error(before, after)
        assert error(rest[:, 26:], after[:, count + 26 :]) < 1e-4
        stream.feed(x[:, :61])
        runtime.reload(causal.bundle("denoiser"), keep_state=False)
        assert error(np.concatenate([stream.feed(x), stream.flush()], 1), before) < 1e-4


def test_an_adapter_beside_the_base(tmp_path):
    base, adapted = causal.make("denoiser"), causal.make("denoiser")
    add_lora(adapted, 2)
    for name, parameter in adapted.named_parameters():
        if ".lora_B." in name:
            nn.init.normal_(parameter)
    save_adapter(adapted, tmp_path / "adapter")
    x = base.example(1, 101)[0].numpy()
    with Runtime.load(causal.bundle("denoiser"), max_streams=2, device="cpu") as runtime:
        runtime.load_adapter("a", tmp_path / "adapter")
        streams = {runtime.open(): base, runtime.open(adapter="a"): adapted}
        pieces = [runtime.feed(dict.fromkeys(streams, part)) for part in np.split(x, [13, 50], 1)]
        got = [
            np.concatenate([*(piece[stream] for piece in pieces), stream.flush()], 1) for stream in streams
        ]
    assert error(*got) > 1e-3
    for own, module in zip(got, streams.values(), strict=True):
        assert error(own, offline(module, x)["output"]) < 1e-4


def test_stacked_streams(denoiser):
    module, runtime = denoiser
    x = module.example(2, 60).numpy()
    with runtime.open() as first, runtime.open() as second:
        got = runtime.feed_stacked([first, second], x)
        assert error(got[1], offline(module, x[1])["output"][:, : got.shape[2]]) < 1e-4
        first.feed(x[0, :, :3])
        with pytest.raises(ValueError, match="equally many frames"):
            runtime.feed_stacked([first, second], x[..., :2])
        assert (first.length, second.length) == (63, 60)


def test_the_scheduler_and_the_server_flush_at_the_end_of_a_sequence(tmp_path):
    pytest.importorskip("fastapi")
    from tests.runtime.serving import INFER, in_process

    module = causal.make("denoiser")
    x = module.example(1, 101)[0].numpy()
    want = offline(module, x)["output"]

    async def main():
        runtime = Runtime.load(causal.bundle("denoiser"), max_streams=1, device="cpu")
        async with Scheduler(runtime, block_tokens=1) as scheduler:
            session = scheduler.open()
            first = await session.feed(x[:, :45])
            whole, last = await scheduler.feed(x), await scheduler.feed(x, last_only=True)  # these park it
            return whole, last, np.concatenate([first, await session.feed(x[:, 45:], close=True)], 1)

    whole, last, pieces = asyncio.run(main())
    assert max(error(whole, want), error(last, want[:, -1:]), error(pieces, want)) < 1e-4
    with in_process(tmp_path, bundle=causal.bundle("denoiser")) as server:
        tensor = {"name": "x", "datatype": "FP32", "shape": [1, 1, 101], "data": x.ravel().tolist()}
        (output,) = server.send(INFER, {"inputs": [tensor]})[1]["outputs"]
    assert error(np.reshape(output["data"], output["shape"])[0], want) < 1e-4


def test_time_axis_by_name_beside_an_input_for_each_call():
    class Steered(Net):
        def forward(self, x, gate, speaker):
            return {"y": self.mix(self.conv(x * gate[:, None]) + speaker[..., None])}

    torch.manual_seed(0)
    module = Steered(None, conv=nn.Conv1d(8, 8, 3, padding=1))
    given = {"x": torch.randn(1, 8, 20), "gate": torch.rand(1, 20), "speaker": torch.randn(1, 8)}
    stream = Runtime.from_module(module, given, time_axis={"x": 2, "y": -1}).open()
    got = [stream.feed({name: x[0].numpy() for name, x in given.items()})["y"], stream.flush()["y"]]
    assert error(np.concatenate(got, 1), module(**given)["y"][0].detach()) < 1e-4
    for axes, message in [
        (3, "time_axis can't be 3 for 'x', which has 3 axes"),
        (0, "time_axis can't be 0 for 'x'"),
        ({"x": 2, "z": 1}, "time_axis names 'z'"),
        ({"x": 2, "y": 1}, "time_axis is 1 for output 'y', but its axis 2"),
        ({"x": 1, "gate": 1}, "one length in time, not {'x': 8, 'gate': 20}"),
    ]:
        with pytest.raises(ValueError, match=message):
            Runtime.from_module(module, given, time_axis=axes)


def test_time_axis_for_whole_sequences():
    module = Net(lambda m, x: m.mix(m.conv(x).flip(2)), conv=nn.Conv1d(8, 8, 3, 2))
    x = module.example(1, 21)
    stream = Runtime.from_module(module, x, whole_sequence=True, time_axis=2).open()
    assert error(stream.feed(x[0]), offline(module, x[0].numpy())["output"]) < 1e-4


def test_the_axis_that_works_is_suggested(tmp_path):
    module = causal.make("valid")
    with pytest.raises(Exception, match="works with time_axis=2"):
        export(module, tmp_path / "bundle", module.example(1, 20))


def test_a_bad_call_names_the_input_and_loses_nothing(denoiser):
    with denoiser[1].open() as stream:
        stream.feed(np.ones((1, 5)))
        before = stream.snapshot()
        with pytest.raises(ValueError, match=r"input 'x' must have shape \[1, 'time'\], not \[5, 1\]"):
            stream.feed(np.ones((5, 1)))
        assert stream.snapshot() == before
    stream = live("patches").open()
    stream.feed(np.ones(11))
    with pytest.raises(ValueError, match="'x' needs 5 more"):
        stream.flush()
    assert stream.feed(np.ones(5)).shape == (8,)


REFUSED = {
    r"feeds earlier frames, which is not causal: sub": lambda m, h: h - h.mean(2, keepdim=True),
    r"a norm over time: group_norm": lambda m, h: F.group_norm(h, 1),
    r"a norm over time: instance_norm": lambda m, h: F.instance_norm(h),
    r"a flip over time": lambda m, h: h.flip(2),
    r"attention": lambda m, h: h @ (h.transpose(1, 2) @ h).softmax(-1),
    r"attention over time: softmax": lambda m, h: h.softmax(2),
    r"of attention over time: softmax": lambda m, h: h * h.softmax(2),
    r"feeds earlier frames, which is not causal: add": lambda m, h: h + (h * h.softmax(2)).sum(2, True),
    r"a token after the sequence.*cat": lambda m, h: torch.cat([h, m.token.expand(h.shape[0], 8, 1)], 2),
    r"bidirectional.*gru in both": lambda m, h: m.both(h.permute(2, 0, 1))[0].permute(1, 2, 0),
    r"depends on the end of the sequence: pad": lambda m, h: F.pad(h, (1, 0), "circular"),
    r"indexing of the first frame": lambda m, h: h - h[..., :1],
    r"argument of mul.*depends on the batch size or length": lambda m, h: h * (2 if h.shape[2] > 500 else 1),
    r"a table of positions.*embedding": lambda m, h: h + m.table(torch.arange(h.shape[2])).T,
    r"Python reads the value of a tensor": lambda m, h: h if h.sum() < 1e9 else -h,
    r"depends on the others in its batch": lambda m, h: h - h.mean(0, keepdim=True),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_stream_is_named(cause):
    torch.manual_seed(0)
    parts = {
        "conv": nn.Conv1d(8, 8, 3),
        "both": nn.GRU(8, 4, bidirectional=True),
        "table": nn.Embedding(5000, 8),
        "token": nn.Parameter(torch.zeros(1)),
    }
    module = Net(lambda m, x: m.mix(REFUSED[cause](m, m.conv(x))), **parts)
    with pytest.raises(ValueError, match=cause):
        Runtime.from_module(module, module.example(1, 64), time_axis=2)


@pytest.mark.large
def test_an_hour_of_audio_takes_no_more_memory_and_does_not_drift(tmp_path):
    # In a process of its own, whose resident size owes nothing to earlier tests.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(stream_for_an_hour, tmp_path).result()


def stream_for_an_hour(tmp_path):
    def function(m, x):
        h = m.mix(m.conv(F.pad(x[:, None], (160, 0))))
        some = x[:, ::160] + 1
        return {
            "wave": m.back(h)[:, 0, :-160],
            "level": some.mean(1),
            "loud": (some * some.softmax(1)).sum(1),
        }

    torch.manual_seed(0)
    module = Net(function, (-1,), conv=nn.Conv1d(1, 8, 320, 160), back=nn.ConvTranspose1d(8, 1, 320, 160))
    stream = Runtime.load(export(module, tmp_path / "bundle", module.example(1, 1600)), device="cpu").open()
    second, sizes = module.example(1, 16000)[0].numpy(), []
    tracemalloc.start()
    for index in range(3600):
        got = [stream.feed({"x": piece}) for piece in np.split(second, [77, 237, 9000])]
        if index == 59:
            wave = np.concatenate([piece["wave"] for piece in got])
        if index in (60, 3599):
            with open("/proc/self/statm") as status:
                sizes.append((tracemalloc.get_traced_memory()[0], 4096 * int(status.read().split()[1])))
    tracemalloc.stop()
    assert np.all(np.subtract(sizes[1], sizes[0]) < [1 << 16, 1 << 21]), sizes
    assert error(np.concatenate([piece["wave"] for piece in got]), wave) < 1e-4
    some = second[::160].astype(float) + 1
    assert abs(got[-1]["level"] - some.mean()) < 1e-6
    assert abs(got[-1]["loud"] - np.average(some, weights=np.exp(some))) < 1e-6


def test_the_manuals_examples(capsys):
    first, second = re.findall(r"```py\w*\n(.*?)```", (ROOT / "docs/streaming.md").read_text("utf-8"), re.S)
    exec(first + second, names := {})
    assert capsys.readouterr().out.strip() == first.rpartition("# ")[2].strip()
    module = Net(lambda m, x: m.mixer(m.change(x)), (-1, 8), change=names["Change"](8))
    assert_streams(module, Runtime.from_module(module, module.example(1, 9)))
