"""Time the `onnxruntime` back end on a CPU, beside eager PyTorch and its own matrix products alone.

"ours" runs our CPU kernels, "standard" the standard graphs, and "C++" the sample program. With
--quantized, a language model's bundles in f32, bf16, int8 and int4 are timed beside each other instead.

python -m benchmarks.cpu [--model NAME] [--threads N] [--max-streams N] [--seconds N] [--bundles DIR]
                         [--json FILE] [--quantized]
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
import torch.nn.functional as F

from benchmarks import sizes
from benchmarks.rows import Work
from benchmarks.rows import checked as checked_tensors
from mamba3_export import export
from mamba3_export.onnx.builder import Builder
from mamba3_export.onnx.scan import FLOAT
from mamba3_export.onnxruntime_host import write_host_folder
from mamba3_files import atomic_file
from mamba3_model import Mamba3, Mamba3LM
from mamba3_plugins.native.cpu import library
from mamba3_runtime import Runtime
from mamba3_runtime.backends.ort import OrtBackend
from mamba3_runtime.backends.ort_cpu import KernelBackend
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import EXPECTED

SAMPLE = Path(__file__).parents[1] / "samples" / "tiny-lm" / "checkpoint"
CPP_SAMPLE = Path(__file__).parents[1] / "samples" / "onnxruntime-cpp"
CALLS = {"decode, 1 x 1": (1, 1), "decode, 8 x 1": (8, 1), "prefill, 1 x 512": (1, 512)}  # streams, tokens
BOUND = 1e-4  # relative L2 error against the reference
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# Each library's idle threads spin for a while after a call, and would take a core from the next contender.
PAUSE_SECONDS = 0.1
TURN_SECONDS, LONG_CALL_SECONDS = 0.05, 0.5
STORAGE: dict[str, dict[str, Any]] = {
    "f32": {"dtype": "f32"},
    "bf16": {},
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4"},
}
SERVE = """
import pathlib, sys
from mamba3_runtime import Runtime
runtime = Runtime.load(sys.argv[1], "onnxruntime", int(sys.argv[2]), device="cpu")
stream = runtime.open()
for ids in [[i % 250 for i in range(512)], *[[1]] * 32]:
    runtime.sample({stream: ids})
print(pathlib.Path("/proc/self/status").read_text())
"""


@dataclass
class Row:
    name: str
    error: float
    ms: dict[str, float]  # by contender: "ours", "standard", "eager", and each way to compute the products
    speedup: float  # over eager PyTorch
    over_floor: float  # our time over that of the fastest products

    @classmethod
    def of(cls, name: str, error: float, ms: dict[str, float], ours: str = "ours") -> Row:
        floor = min(time for way, time in ms.items() if way.startswith("products"))
        return cls(name, error, ms, ms["eager"] / ms[ours], ms[ours] / floor)


class Small(torch.nn.Module):
    """A network of the size used for audio and control: 4 layers of width 128, with P and N of 16."""

    def __init__(self) -> None:
        super().__init__()
        self.norms = torch.nn.ModuleList(torch.nn.RMSNorm(128) for _ in range(4))
        self.mixers = torch.nn.ModuleList(Mamba3(128, d_state=16, headdim=16) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for norm, mixer in zip(self.norms, self.mixers, strict=True):
            x = x + mixer(norm(x))
        return x


def checked(name: str, got: object, want: object) -> float:
    ours, exact = (torch.tensor(np.asarray(x)).flatten() for x in (got, want))
    return checked_tensors(name, ours, exact, BOUND)


def race(contenders: dict[str, Work], seconds: float, **self_timed: Callable[[], float]) -> dict[str, float]:
    """Median milliseconds. The contenders take short turns, in rounds, until the time is up."""
    takers = {name: functools.partial(turn, work) for name, work in contenders.items()} | self_timed
    turns: dict[str, list[float]] = {name: [] for name in takers}
    end = time.perf_counter() + seconds
    while True:
        for name, take in takers.items():
            turns[name].append(take())
        if time.perf_counter() >= end:
            return {name: statistics.median(times) for name, times in turns.items()}


def turn(work: Work) -> float:
    """The first call only wakes the threads and warms the caches, unless it is too long for that to count."""
    time.sleep(PAUSE_SECONDS)
    # One thread's processor time leaves out the time that other programs take.
    clock = time.thread_time if os.environ.get("OMP_NUM_THREADS") == "1" else time.perf_counter
    marks = [clock()]
    while marks[-1] - marks[0] < (TURN_SECONDS if len(marks) > 2 else LONG_CALL_SECONDS):
        work()
        marks.append(clock())
    times = np.diff(marks)
    return 1e3 * float(np.median(times[1:] if len(times) > 1 else times))


def product_session(matrices: list[np.ndarray], threads: int, packed: bool) -> onnxruntime.InferenceSession:
    """One graph of every product, with the weights repacked as ONNX Runtime likes them, or as they are."""
    g, weights = Builder("products"), {f"w{i}": w for i, w in enumerate(matrices)}
    inputs = [ir.val(f"x{i}", FLOAT, ("rows", w.shape[1])) for i, w in enumerate(matrices)]
    held = [  # the session is handed their numbers, since a graph can't hold more than 2 GB
        ir.val(
            name, const_value=ir.ExternalTensor(name, 0, w.nbytes, FLOAT, shape=ir.Shape(w.shape), name=name)
        )
        for name, w in weights.items()
    ]
    outputs = [g.Gemm(x, w, transB=1) for x, w in zip(inputs, held, strict=True)]
    for value in outputs:
        value.dtype = FLOAT
    graph = ir.Graph(inputs, outputs, nodes=g.nodes, initializers=held, opset_imports={"": 18}, name=g.prefix)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.disable_prepacking", "0" if packed else "1")
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(w) for w in matrices]
    options.add_external_initializers(list(weights), values)
    model = ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class Products:
    """A model's matrix products and nothing else, in float32, by each library that we have."""

    def __init__(self, model: torch.nn.Module, threads: int) -> None:
        self.weights = [m.weight.detach() for m in model.modules() if isinstance(m, torch.nn.Linear)]
        self.arrays = [weight.numpy() for weight in self.weights]
        self.sessions = {
            "ort packed": product_session(self.arrays, threads, True),
            "ort unpacked": product_session(self.arrays, threads, False),
        }

    def contenders(self, tokens: int, logits: int) -> dict[str, Work]:
        """For this many tokens, of which `logits` reach the head, the last matrix."""
        counts = [tokens] * (len(self.weights) - 1) + [logits]
        xs = [torch.randn(count, w.shape[1]) for count, w in zip(counts, self.weights, strict=True)]
        feeds = {f"x{i}": x.numpy() for i, x in enumerate(xs)}
        ways: dict[str, Callable[[], list]] = {
            "torch": lambda: list(map(F.linear, xs, self.weights)),
            "numpy": lambda: [x @ w.T for x, w in zip(feeds.values(), self.arrays, strict=True)],
        } | {name: lambda s=session: s.run(None, feeds) for name, session in self.sessions.items()}
        want = [x.double() @ w.double().T for x, w in zip(xs, self.weights, strict=True)]
        for name, work in ways.items():
            for got, exact in zip(work(), want, strict=True):
                checked(f"a product by {name}", got, exact)
        return {f"products, {name}": work for name, work in ways.items()}


@torch.no_grad()
def measure(
    name: str,
    model: Mamba3LM,
    runtimes: dict[str, Runtime],
    products: Products,
    shape: tuple[int, int],
    seconds: float,
) -> Row:
    """Calls of `shape`, each going on from the one before, that return the last logits of each stream."""
    batch, tokens = shape
    ids = torch.randint(model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    last, state = torch.full((batch, 1), tokens - 1), None
    calls = {way: {runtime.open(): row for row in ids.tolist()} for way, runtime in runtimes.items()}
    feeds = {way: functools.partial(runtimes[way].feed, call, last_only=True) for way, call in calls.items()}

    def eager() -> torch.Tensor:
        nonlocal state
        logits, state = model(ids, state, positions=last if tokens > 1 else None)
        return logits

    wanted = [eager(), eager()]  # the second call reads the state
    error = max(checked(name, [*feed().values()], want) for feed in feeds.values() for want in wanted)
    ms = race(feeds | {"eager": eager} | products.contenders(batch * tokens, batch), seconds)
    for call in calls.values():
        for stream in call:
            stream.close()
    return Row.of(name, error, ms)


@contextlib.contextmanager
def both_runtimes(bundle: Path, max_streams: int) -> Iterator[dict[str, Runtime]]:
    with (
        Runtime(opened := Bundle(bundle), KernelBackend(opened, max_streams, library.load())) as ours,
        Runtime(opened, OrtBackend(opened, "cpu", max_streams)) as standard,
    ):
        yield {"ours": ours, "standard": standard}


def language_model(name: str) -> Mamba3LM:
    if name == "sample":
        return Mamba3LM.from_pretrained(SAMPLE, dtype=None)
    return sizes.random_model(name, torch.bfloat16, "cpu")


def language_rows(name: str, folder: Path, threads: int, max_streams: int, seconds: float) -> Iterator[Row]:
    """The bundle holds bf16 weights, as the official checkpoints do. Every contender computes in float32."""
    model = language_model(name)
    bundle = folder / name if (folder / name).exists() else export(model, folder / name, tokenizer="bytes")
    products = Products(model.float().eval(), threads)
    with both_runtimes(bundle, max_streams) as runtimes:
        for label, shape in CALLS.items():
            if shape[0] <= max_streams:
                yield measure(f"{name} {label}", model, runtimes, products, shape, seconds)


def quantized_rows(name: str, folder: Path, max_streams: int, seconds: float) -> Iterator[dict[str, Any]]:
    """Each way to store the weights, on our kernels and on the standard graphs, and then their memory."""
    bundles = {kind: folder / (name if kind == "bf16" else f"{name}-{kind}") for kind in STORAGE}
    for kind, path in bundles.items():
        if not path.exists():
            bundles[kind] = export(language_model(name), path, tokenizer="bytes", **STORAGE[kind])
    with contextlib.ExitStack() as stack:
        runtimes, errors = {}, []
        for kind, path in bundles.items():
            want, _ = Bundle(path).tensors(EXPECTED)  # the reference's results on these very weights
            for way, runtime in stack.enter_context(both_runtimes(path, max_streams)).items():
                runtimes[f"{way}, {kind}"], (*prompt, last) = runtime, want["input_ids"][0].tolist()
                with runtime.open() as stream:
                    logits = np.concatenate([stream.feed(prompt), stream.feed([last])])
                errors.append(checked(f"{name} {kind}", logits[want["positions"][0]], want["logits"][0]))
        for label, (batch, tokens) in CALLS.items():
            if batch <= max_streams:
                with contextlib.ExitStack() as streams:
                    feeds: dict[str, Work] = {}
                    for way, runtime in runtimes.items():
                        call = {streams.enter_context(runtime.open()): [i] * tokens for i in range(batch)}
                        feeds[way] = functools.partial(runtime.feed, call, last_only=True)
                    yield {"name": f"{name} {label}", "error": max(errors), "ms": race(feeds, seconds)}
    for way in ("ours", "standard"):
        for kind, path in bundles.items():
            yield {"name": f"{name} memory, {way}, {kind}", "MiB": memory(path, way, max_streams)}


def memory(bundle: Path, way: str, max_streams: int) -> dict[str, float]:
    """What a process of its own holds after a prompt and some steps, and its peak. It needs Linux."""
    environment = os.environ | {library.SWITCH: str(int(way == "ours"))}
    status = subprocess.check_output(
        [sys.executable, "-W", "error::UserWarning", "-c", SERVE, bundle, str(max_streams)],
        env=environment,
        text=True,
    )
    kib = {key: int(value) for key, value in re.findall(r"(Vm\w+):\s+(\d+)", status)}
    return {"resident": kib["VmRSS"] / 1024, "peak": kib["VmHWM"] / 1024}


@torch.no_grad()
def small_rows(name: str, folder: Path, threads: int, max_streams: int, seconds: float) -> Iterator[Row]:
    """One float32 frame a call, through `Stream.feed` and from the C++ sample."""
    torch.manual_seed(0)
    model, frames = Small().eval(), torch.randn(1, 1000, 128)
    bundle = folder / name if (folder / name).exists() else export(model, folder / name, (frames[:, :8],))
    host = write_host_folder(folder / f"{name}-host", bundle).parent
    subprocess.run(
        ["bash", CPP_SAMPLE / "build.sh", host], check=True, env=os.environ | {"PYTHON": sys.executable}
    )
    want, errors = model(frames)[0], []

    def cpp() -> float:
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as taken:  # a pipe would wake us up
            frames.numpy().tofile(given)
            given.seek(0)
            command = [host / "stream", host, "1", str(threads)]
            done = subprocess.run(command, stdin=given, stdout=taken, stderr=subprocess.PIPE, check=True)
            taken.seek(0)
            errors.append(checked("the C++ sample", np.fromfile(taken, np.float32), want))
        return float(done.stderr.splitlines()[-1].split()[0]) / 1e3

    with (
        both_runtimes(bundle, max_streams) as runtimes,
        Runtime.from_module(model, (frames[:, :8],)) as eager,
    ):
        feeds = {}
        for way, runtime in (runtimes | {"eager": eager}).items():
            stream = runtime.open()
            errors.append(checked(name, [stream.feed(x[None].numpy()) for x in frames[0, :8]], want[:8]))
            feeds[way] = functools.partial(stream.feed, frames[0, :1].numpy())
        ms = race(feeds | Products(model, threads).contenders(1, 1), seconds, **{"C++": cpp})
    yield Row.of(f"{name} frame", max(errors), ms)
    yield Row.of(f"{name} frame from C++", max(errors), ms, "C++")


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.is_file() else []
    return next(
        (x.partition(":")[2].strip() for x in lines if x.startswith("model name")), platform.machine()
    )


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def listed(figures: dict[str, float], digits: int) -> str:
    return "; ".join(f"{name} {figure:.{digits}f}" for name, figure in figures.items())


def report_floats(args: argparse.Namespace, folder: Path) -> Iterator[dict[str, Any]]:
    for name in args.model or ["small", "sample", "siso-187m"]:
        rows = small_rows if name == "small" else language_rows
        for row in rows(name, folder, args.threads, args.max_streams, args.seconds):
            print(
                f"{row.name:28} error {row.error:.1e}, {row.speedup:.2f} times as fast as eager, "
                f"{row.over_floor:.2f} times the products"
            )
            print("    ms:", listed(row.ms, 3), flush=True)
            yield asdict(row)


def report_quantized(args: argparse.Namespace, folder: Path) -> Iterator[dict[str, Any]]:
    for name in args.model or ["siso-187m"]:
        for row in quantized_rows(name, folder, args.max_streams, args.seconds):
            unit, digits = ("ms", 3) if "ms" in row else ("MiB", 0)
            print(f"{row['name']:36} {unit}: {listed(row[unit], digits)}", flush=True)
            yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", action="append", choices=["small", "sample", *sizes.SIZES], help="default: the first three"
    )
    parser.add_argument(
        "--threads", type=positive, default=torch.get_num_threads(), help="for every contender"
    )
    parser.add_argument("--max-streams", type=positive, default=64, help="as in Runtime.load")
    parser.add_argument("--seconds", type=positive, default=30, help="to spend on each row")
    parser.add_argument("--bundles", type=Path, help="keep the bundles in this folder, and reuse those in it")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--quantized", action="store_true", help="compare 8- and 4-bit weights with floats")
    args = parser.parse_args()
    if args.quantized and "small" in (args.model or ()):
        parser.error("--quantized takes language models, and small is none")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    wanted = dict.fromkeys(THREAD_VARIABLES, str(args.threads))
    if not wanted.items() <= os.environ.items():  # the libraries have read them already, so start again
        os.execve(sys.executable, sys.orig_argv, os.environ | wanted)
    setting = {
        "cpu": processor(),
        "threads": args.threads,
        "instructions": library.load().instructions,
        "max_streams": args.max_streams,
        **{package.__name__: package.__version__ for package in (onnxruntime, torch, np)},
    }
    print(", ".join(f"{key} {value}" for key, value in setting.items()))
    with tempfile.TemporaryDirectory() as scratch:
        report = report_quantized if args.quantized else report_floats
        results = list(report(args, args.bundles or Path(scratch)))
    if args.json:
        with atomic_file(args.json) as path:
            path.write_text(json.dumps(setting | {"rows": results}, indent=1))


if __name__ == "__main__":
    main()
