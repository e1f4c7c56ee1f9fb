"""Time everyday work through the public API: small batches, prompts, sampling, parking and small modules.

python -m benchmarks.cliffs [--only TEXT] [--json FILE] [--profile]

The groups siso-187m, siso-1.5b, live, module and LoRA can run as separate processes. Each result is
checked before it is timed, and all times are by the wall clock.
"""

from __future__ import annotations

import copy
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import finetune, sizes, speed, timing
from benchmarks.models import DECODED, on_the_reference
from benchmarks.rows import PLAIN_MARGIN, Row, Work, checked, distance
from mamba3_finetune import NextTokenLoss, Schedule, Trainer, add_lora
from mamba3_model import Mamba3, Mamba3LM
from mamba3_runtime import Runtime, Sampler, Scheduler

BATCHES = (1, 2, 4, 8, 16)
PROMPTS = (16, 64, 65, 128, 129, 256, 512, 1024)
SAMPLERS: dict[str, dict[str, Any]] = {
    "top-k 40, top-p 0.9": {"top_k": 40, "top_p": 0.9},
    "top-p 0.9": {"top_p": 0.9},
}
PENALTIES: dict[str, Any] = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "min_p": 0.05}
F32_BOUND = 1e-4
REPEATS = 100
SWAPS = 5
AFTER_SWAP_SECONDS = 0.05  # the parked state is still being copied when the restored one's call returns

Rows = Iterator[tuple[Row, Work]]
Wanted = Callable[[str], bool]


def timed(name: str, error: float, work: Work, repeats: int | None = None) -> tuple[Row, Work]:
    return Row(name, error, timing.on_host(work, repeats or REPEATS), 0, 0), work


class LanguageModel:
    """One model's rows. Every stream is fed a prefix of one sequence, whose logits the reference gives."""

    def __init__(self, model: Mamba3LM, runtime: Runtime) -> None:
        self.runtime, config = runtime, model.config
        self.ids = np.random.default_rng(0).integers(config.vocab_size, size=max(PROMPTS)).tolist()
        lengths, ids = [DECODED, *PROMPTS], torch.tensor([self.ids], device=model.lm_head.weight.device)
        with on_the_reference():
            exact, plain = (
                m.lm_head(m.backbone(ids)[0][0, [n - 1 for n in lengths]]).cpu()
                for m in (Mamba3LM.from_weights(config, model.state_dict(), torch.float32), model)
            )
        self.want = dict(zip(lengths, exact, strict=True))
        self.bound = max(PLAIN_MARGIN * max(map(distance, plain, exact)), F32_BOUND)

    def check(self, name: str, logits: np.ndarray, length: int) -> float:
        return checked(name, torch.tensor(logits[-1]), self.want[length], self.bound)

    def decode(self, name: str, batch: int) -> Rows:
        runtime, streams = self.runtime, [self.runtime.open() for _ in range(batch)]
        for call in (runtime.feed, runtime.sample):
            for stream in streams:
                stream.reset()
            results: list[Any] = [call({x: [token] for x in streams}) for token in self.ids[:DECODED]]
            if call == runtime.feed:
                error = max(self.check(name, x, DECODED) for x in results[-1].values())
                best = [int(x[0, : runtime.vocab_size].argmax()) for x in results[-1].values()]
        require(name, list(results[-1].values()) == best)
        yield timed(name, error, functools.partial(runtime.sample, {stream: [1] for stream in streams}))
        for stream in streams:
            stream.close()

    def first_token(self, name: str, length: int) -> Rows:
        with self.runtime.open() as stream:
            logits = stream.feed(self.ids[:length], last_only=True)
            stream.reset()
            work = functools.partial(self.runtime.sample, {stream: np.array(self.ids[:length])})
            require(name, work()[stream] == logits[0, : self.runtime.vocab_size].argmax())
            yield timed(name, self.check(name, logits, length), work, REPEATS // 5)

    def sampling(self, name: str, options: dict[str, Any]) -> Rows:
        with self.runtime.open() as stream:
            logits = stream.feed(self.ids[:DECODED], last_only=True)
            stream.reset()
            samplers, inputs = {stream: Sampler(seed=0, **options)}, {stream: [1]}
            token = self.runtime.sample({stream: self.ids[:DECODED]}, samplers)[stream]
            own = torch.tensor(logits[0, : self.runtime.vocab_size])
            kept = own.topk(options.get("top_k", len(own))).values
            require(
                name, own[token] >= kept[-1] and kept.softmax(0)[kept > own[token]].sum() < options["top_p"]
            )
            greedy = timing.on_host(functools.partial(self.runtime.sample, inputs), REPEATS)
            work = functools.partial(self.runtime.sample, inputs, samplers)
            yield (
                Row(name, self.check(name, logits, DECODED), timing.on_host(work, REPEATS) - greedy, 0, 0),
                work,
            )

    def penalties(self, name: str, batch: int) -> Rows:
        """A step after the longest prompt, all of which the repetition penalty remembers."""
        runtime, prompt = self.runtime, np.array(self.ids)
        streams, options = [runtime.open() for _ in range(batch)], PENALTIES | {"logit_bias": {1: -100}}
        samplers = {stream: Sampler(seed=0, **options) for stream in streams}
        logits, on_host = streams[0].feed(prompt, last_only=True), Sampler(seed=0, **options).start(prompt)
        streams[0].reset()
        tokens = {runtime.sample({stream: prompt}, samplers)[stream] for stream in streams}
        require(name, tokens == {on_host.choose(logits[0], runtime.vocab_size)})
        inputs = {stream: [1] for stream in streams}
        greedy = timing.on_host(functools.partial(runtime.sample, inputs), REPEATS)
        work = functools.partial(runtime.sample, inputs, samplers)
        yield (
            Row(name, self.check(name, logits, len(prompt)), timing.on_host(work, REPEATS) - greedy, 0, 0),
            work,
        )
        for stream in streams:
            stream.close()

    def snapshot(self, name: str) -> Rows:
        with self.runtime.open() as stream:
            for token in self.ids[: DECODED - 1]:
                stream.feed([token])
            with self.runtime.restore(stream.snapshot()) as restored:
                error = self.check(name, restored.feed([self.ids[DECODED - 1]]), DECODED)
            yield timed(name, error, stream.snapshot, 7)

    def stall(self, name: str) -> Rows:
        """How much longer a generation waits for a token while another session takes an idle one's slot."""
        with Scheduler(self.runtime) as scheduler:
            sessions = [scheduler.open() for _ in range(self.runtime.max_streams + SWAPS)]
            for session in sessions:
                session.feed(self.ids[: DECODED - 1], last_only=True).result()
            tokens, stalls, errors = scheduler.generate([1], max_tokens=100_000), [], []
            list(itertools.islice(tokens, DECODED))
            for session in sessions[:SWAPS]:
                swaps, marks = scheduler.stats().swaps, [time.perf_counter()]
                call, last_pending = session.feed([self.ids[DECODED - 1]], last_only=True), marks[0]
                while not call.done() or marks[-1] < last_pending + AFTER_SWAP_SECONDS:
                    next(tokens)
                    marks.append(time.perf_counter())
                    last_pending = last_pending if call.done() else marks[-1]
                require(name, scheduler.stats().swaps == swaps + 1)
                errors.append(self.check(name, call.result(), DECODED))
                gaps = 1e3 * np.diff(marks)
                stalls.append(float(gaps.max() - np.median(gaps)))
            tokens.close()
        yield Row(name, max(errors), statistics.median(stalls), 0, 0), int


def require(name: str, is_right: Any) -> None:
    if not is_right:
        raise SystemExit(f"{name} is wrong")


def language_rows(size: str, make: Callable[[], Mamba3LM], wanted: Wanted) -> Rows:
    kind = LanguageModel
    jobs: dict[str, tuple[Any, ...]] = {f"decode, batch {n}": (kind.decode, n) for n in BATCHES}
    jobs |= {f"{name}, over greedy": (kind.sampling, options) for name, options in SAMPLERS.items()}
    jobs |= {f"penalties, batch {n}, over greedy": (kind.penalties, n) for n in (1, max(BATCHES))}
    jobs |= {f"first token after {n} ids": (kind.first_token, n) for n in PROMPTS}
    jobs |= {"snapshot": (kind.snapshot,), "stall to park and restore": (kind.stall,)}
    if jobs := {f"{size} {name}": job for name, job in jobs.items() if wanted(f"{size} {name}")}:
        with sizes.runtime_of(model := make(), max(BATCHES)) as runtime:
            subject = LanguageModel(model, runtime)
            for name, (method, *arguments) in jobs.items():
                yield from method(subject, name, *arguments)


class SmallModule(nn.Module):
    """Four pre-norm residual layers of width 128, with head width 16 and state size 16."""

    def __init__(self, layers: int = 4, width: int = 128) -> None:
        super().__init__()
        self.width = width
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(layers))
        self.mixers = nn.ModuleList(Mamba3(width, d_state=16, headdim=16) for _ in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        for norm, mixer in zip(self.norms, self.mixers, strict=True):
            x = x + mixer(norm(x))
        return x


def live_rows(module: SmallModule, many: int, wanted: Wanted) -> Rows:
    device = next(module.parameters()).device
    ways = [(1, "a dict"), (many, "a dict"), (many, "stacked")] + [(many, "on the GPU")] * (
        device.type == "cuda"
    )
    named = {f"live module, {count} x 1, {way}": (count, way) for count, way in ways}
    if not any(map(wanted, named)):
        return
    frames = torch.randn(many, 3, module.width, device=device)
    with on_the_reference():
        want = module(frames)[:, -1:].cpu()
    with Runtime.from_module(module, frames[:2], many) as runtime:
        for name in filter(wanted, named):
            count, way = named[name]
            streams = [runtime.open() for _ in range(count)]
            for frame in frames[:count].split(1, 1):
                given: Any = frame.contiguous() if way == "on the GPU" else frame.cpu().numpy().copy()
                if way == "a dict":
                    work = functools.partial(runtime.feed, dict(zip(streams, given, strict=True)))
                    got = torch.tensor(np.stack(list(work().values())))
                else:
                    work = functools.partial(runtime.feed_stacked, streams, given, on_device=way != "stacked")
                    got = torch.from_dlpack(work()).cpu()
            yield timed(name, checked(name, got, want[:count], F32_BOUND), work, 5 * REPEATS)
            for stream in streams:
                stream.close()


@torch.enable_grad()
def module_training(
    name: str, module: SmallModule, shape: tuple[int, int], mode: str | None
) -> tuple[Row, Work]:
    parameters = list(module.parameters())
    x = torch.randn(*shape, module.width, device=parameters[0].device)
    called: Any = torch.compile(module, mode=mode) if mode else module

    @torch.enable_grad()
    def gradients(called: Any) -> tuple[Tensor, ...]:
        torch.compiler.cudagraph_mark_step_begin()
        result = torch.autograd.grad(called(x).square().mean(), parameters)
        if x.is_cuda:
            torch.cuda.synchronize()
        return result

    got = torch.cat([g.flatten() for g in gradients(called)])
    with on_the_reference():
        want = torch.cat([g.flatten() for g in gradients(module)])
    return timed(name, checked(name, got, want, 10 * F32_BOUND), lambda: gradients(called), REPEATS // 3)


@torch.enable_grad()
def lora(name: str, model: Mamba3LM, length: int) -> tuple[Row, Work]:
    """As `mamba3 finetune` trains an adapter by default. The loss of the last step is checked."""
    add_lora(model, finetune.RANK)
    loss, batch = NextTokenLoss(checkpointing=True), finetune.random_batch(1, length)
    trainer = Trainer(model, loss, Schedule(100), weigh=loss.weigh, precision="bf16", cuda_graph=None)

    @torch.enable_grad()
    def step() -> float:
        trainer.step(batch)
        require(name, not (report := trainer.report()).skipped)
        return report.loss

    for _ in range(4):  # past the capture of a graph
        step()
    ids, labels = (x.to(model.lm_head.weight.device) for x in batch[:2])
    with on_the_reference(), torch.no_grad():
        want = F.cross_entropy(copy.deepcopy(model).float()(ids).logits[0], labels[0]).cpu()
    return timed(name, checked(name, torch.tensor(step()), want, 1e-2), step, 7)


def rows(only: list[str], with_peer: bool, autotune: bool) -> Rows:
    def wanted(name: str) -> bool:
        return not only or any(text in name for text in only)

    for size in ("siso-187m", "siso-1.5b"):
        yield from language_rows(size, functools.partial(sizes.random_model, size), wanted)
    torch.manual_seed(0)
    yield from live_rows(module := SmallModule().cuda(), 256, wanted)
    for way, mode in {"eager": None, "compiled": "default", "reduce-overhead": "reduce-overhead"}.items():
        if wanted(name := f"module and backward, 8 x 256, {way}"):
            yield module_training(name, module, (8, 256), mode)
    if wanted(name := f"LoRA step at 187M, 1 x {finetune.LENGTH}"):
        yield lora(name, sizes.random_model("siso-187m"), finetune.LENGTH)


if __name__ == "__main__":
    speed.main(rows, __doc__)
