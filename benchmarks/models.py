"""The speed table's rows for whole models, through the public `Runtime` and `Trainer`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import finetune, peer, sizes, timing
from benchmarks.layers import state_bytes
from benchmarks.rows import PLAIN_MARGIN, Row, Work, checked, distance
from mamba3_finetune import NextTokenLoss
from mamba3_model import Mamba3LM
from mamba3_model.ops import gpu

DECODED = 12  # tokens before a decode row is checked, so that every head has written its state


def on_the_reference() -> contextlib.AbstractContextManager[object]:
    return mock.patch.object(gpu, "device_of", return_value=None)


def inference(size: str, jobs: dict[str, tuple[int, int]], with_peer: bool) -> Iterator[tuple[Row, Work]]:
    """By the wall clock: ids go up, and the chosen tokens come back."""
    model = sizes.random_model(size)
    config, weights = model.config, sum(p.numel() for p in model.parameters())
    top = model.backbone.layers[-1]  # past its scan, only the last position counts
    once = sum(p.numel() for part in (top.mixer.out_proj, top.mlp, model.lm_head) for p in part.parameters())
    exact = Mamba3LM.from_weights(config, model.state_dict(), torch.float32)
    with sizes.runtime_of(model, 2 * max(batch for batch, _ in jobs.values())) as runtime:
        for name, (batch, time) in jobs.items():
            ids = np.random.default_rng(0).integers(config.vocab_size, size=(batch, max(time, DECODED)))
            streams = [runtime.open() for _ in range(batch)]
            for first in range(0, ids.shape[1], time):
                piece = ids[:, first : first + time]
                inputs = dict(zip(streams, piece.tolist() if time == 1 else piece, strict=True))
                if first + time == ids.shape[1]:
                    forks = {stream.fork(): row for stream, row in inputs.items()}
                logits = runtime.feed(inputs, last_only=True)
            chosen = torch.tensor(list(runtime.sample(forks).values()))
            checked(
                f"{name}'s choice",
                chosen,
                torch.tensor([float(row.argmax()) for row in logits.values()]),
                1e-9,
            )
            got = logits[streams[-1]]
            with on_the_reference():
                last = torch.tensor(ids[-1:], device="cuda")
                want, plain = (m.lm_head(m.backbone(last)[0][:, -1]).cpu() for m in (exact, model))
            error = checked(name, torch.tensor(got), want, PLAIN_MARGIN * distance(plain, want))
            ours = functools.partial(runtime.sample, inputs)
            row = Row(
                name,
                error,
                timing.on_host(ours, 100 if time == 1 else 5),
                2 * weights + config.n_layer * state_bytes(config.layer_shape, batch),
                2 * batch * (time * (weights - once) + once),
                plain_bf16_error=distance(plain, want),
            )
            if with_peer and time == 1 and size.startswith("siso"):
                row.peer_ms = timing.in_graph(peer.decoder(model, torch.tensor(ids[:, 0], device="cuda")))
            yield row, ours
            for stream in (*streams, *forks):
                stream.close()


@torch.enable_grad()
def training(name: str, size: str, rows: int, graph: bool) -> tuple[Row, Work]:
    """A full update. The gradients of all weights are checked first, on a short batch."""
    model, batch = sizes.random_model(size, torch.float32), finetune.random_batch(1, 256)
    ids, labels = (x.cuda() for x in batch[:2])

    def gradients(fused: bool, low_precision: bool) -> Tensor:
        with contextlib.nullcontext() if fused else on_the_reference():
            with torch.autocast("cuda", torch.bfloat16, enabled=low_precision):
                if fused:
                    loss = NextTokenLoss()(model, batch._replace(input_ids=ids, labels=labels))
                else:
                    loss = F.cross_entropy(model(ids).logits[0].float(), labels[0])
            return torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(model.parameters()))])

    want = gradients(False, False)
    plain = distance(gradients(False, True), want)
    error = checked(name, gradients(True, True), want, PLAIN_MARGIN * plain)
    del want
    step, weights = finetune.stepper(model, rows, graph), sum(p.numel() for p in model.parameters())
    ms, peak_gib = finetune.measure(step)
    flop = 6 * rows * finetune.LENGTH * weights
    return Row(name, error, ms, 0, flop, plain_bf16_error=plain, peak_mib=1024 * peak_gib), step
