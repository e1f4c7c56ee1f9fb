"""Time the `onnxruntime` back end on a CPU, beside eager PyTorch and its own matrix products alone.

python -m benchmarks.cpu [--model NAME] [--threads N] [--max-streams N] [--seconds N] [--json FILE]
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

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
from mamba3_files import atomic_file
from mamba3_model import Mamba3LM
from mamba3_runtime import Runtime

SAMPLE = Path(__file__).parents[1] / "samples" / "tiny-lm" / "checkpoint"
CALLS = {"decode, 1 x 1": (1, 1), "decode, 8 x 1": (8, 1), "prefill, 1 x 512": (1, 512)}  # streams, tokens
BOUND = 1e-4  # relative L2 error against the reference
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# Each library's idle threads spin for a while after a call, and would take a core from the next contender.
PAUSE_SECONDS = 0.1
TURN_SECONDS, LONG_CALL_SECONDS = 0.05, 0.5


@dataclass
class Row:
    name: str
    error: float
    ms: dict[str, float]  # by contender: "ours", "eager", and each way to compute the products
    speedup: float  # over eager PyTorch
    over_floor: float  # our time over that of the fastest products


def checked(name: str, got: object, want: object) -> float:
    ours, exact = (torch.tensor(np.asarray(x)).flatten() for x in (got, want))
    return checked_tensors(name, ours, exact, BOUND)


def race(contenders: dict[str, Work], seconds: float) -> dict[str, float]:
    """Median milliseconds. The contenders take short turns, in rounds, until the time is up."""
    turns: dict[str, list[float]] = {name: [] for name in contenders}
    end = time.perf_counter() + seconds
    while True:
        for name, work in contenders.items():
            turns[name].append(turn(work))
        if time.perf_counter() >= end:
            return {name: statistics.median(times) for name, times in turns.items()}


def turn(work: Work) -> float:
    """The first call only wakes the threads and warms the caches, unless it is too long for that to count."""
    time.sleep(PAUSE_SECONDS)
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < (TURN_SECONDS if len(marks) > 2 else LONG_CALL_SECONDS):
        work()
        marks.append(time.perf_counter())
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

    def __init__(self, model: Mamba3LM, threads: int) -> None:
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
    name: str, model: Mamba3LM, runtime: Runtime, products: Products, shape: tuple[int, int], seconds: float
) -> Row:
    """Calls of `shape`, each going on from the one before, that return the last logits of each stream."""
    batch, tokens = shape
    ids = torch.randint(runtime.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    last, state = torch.full((batch, 1), tokens - 1), None
    call = {runtime.open(): row for row in ids.tolist()}

    def ours() -> list[np.ndarray]:
        return list(runtime.feed(call, last_only=True).values())

    def eager() -> torch.Tensor:
        nonlocal state
        logits, state = model(ids, state, positions=last if tokens > 1 else None)
        return logits

    error = max(checked(name, ours(), eager()) for _ in range(2))  # the second call reads the state
    floors = products.contenders(batch * tokens, batch)
    ms = race({"ours": ours, "eager": eager} | floors, seconds)
    for stream in call:
        stream.close()
    return Row(name, error, ms, ms["eager"] / ms["ours"], ms["ours"] / min(ms[way] for way in floors))


def rows(name: str, threads: int, max_streams: int, seconds: float) -> Iterator[Row]:
    """The bundle holds bf16 weights, as the official checkpoints do. Every contender computes in float32."""
    if name == "sample":
        model = Mamba3LM.from_pretrained(SAMPLE, dtype=None)
    else:
        model = sizes.random_model(name, torch.bfloat16, "cpu")
    with tempfile.TemporaryDirectory() as folder:
        bundle = export(model, Path(folder) / "bundle", tokenizer="bytes")
        products = Products(model.float().eval(), threads)
        with Runtime.load(bundle, "onnxruntime", max_streams, device="cpu") as runtime:
            for label, shape in CALLS.items():
                if shape[0] <= max_streams:
                    yield measure(f"{name} {label}", model, runtime, products, shape, seconds)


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", action="append", choices=["sample", *sizes.SIZES], help="default: sample and siso-187m"
    )
    parser.add_argument(
        "--threads", type=positive, default=torch.get_num_threads(), help="for every contender"
    )
    parser.add_argument("--max-streams", type=positive, default=64, help="as in Runtime.load")
    parser.add_argument("--seconds", type=positive, default=30, help="to spend on each row")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    args = parser.parse_args()
    wanted = dict.fromkeys(THREAD_VARIABLES, str(args.threads))
    if not wanted.items() <= os.environ.items():  # the libraries have read them already, so start again
        os.execve(sys.executable, sys.orig_argv, os.environ | wanted)
    setting = {
        "cpu": processor(),
        "threads": args.threads,
        "max_streams": args.max_streams,
        **{library.__name__: library.__version__ for library in (onnxruntime, torch, np)},
    }
    print(", ".join(f"{key} {value}" for key, value in setting.items()))
    results = []
    for name in args.model or ["sample", "siso-187m"]:
        for row in rows(name, args.threads, args.max_streams, args.seconds):
            print(
                f"{row.name:28} error {row.error:.1e}, {row.speedup:.2f} times as fast as eager, "
                f"{row.over_floor:.2f} times the products"
            )
            print("    ms:", "; ".join(f"{way} {ms:.3f}" for way, ms in row.ms.items()), flush=True)
            results.append(asdict(row))
    if args.json:
        with atomic_file(args.json) as path:
            path.write_text(json.dumps(setting | {"rows": results}, indent=1))


if __name__ == "__main__":
    main()
