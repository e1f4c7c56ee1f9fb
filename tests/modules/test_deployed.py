"""A module's bundle in the server, and before a real TensorRT parser and builder."""

import asyncio
import shutil
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

from mamba3_export import build
from mamba3_runtime import Runtime, Scheduler
from tests import standin
from tests.modules import zoo
from tests.modules.zoo import assert_same, frames, offline, sequence
from tests.runtime.serving import INFER, in_process
from tests.support import ROOT


@pytest.mark.parametrize("name", ["policy", "bidirectional"])
def test_the_scheduler_cuts_only_what_may_be_cut(name):
    module = zoo.make(name)
    inputs = [sequence(module, time) for time in (50, 1, 20)]

    async def main():
        async with Scheduler(
            Runtime.load(zoo.bundle(name), max_streams=2, device="cpu"), block_tokens=1
        ) as scheduler:
            return await asyncio.gather(*map(scheduler.feed, inputs)), scheduler.stats().batches

    results, batches = asyncio.run(main())
    assert (batches > 3) == (name == "policy")
    for given, result in zip(inputs, results, strict=True):
        assert len(next(iter(result.values()))) == len(next(iter(given.values())))
        assert_same(result, offline(module, given))


def test_a_policy_over_kserve(tmp_path):
    module = zoo.make("policy")
    inputs, types = sequence(module, 5), {"FP32": np.float32, "INT64": np.int64}

    def infer(piece, **parameters):
        tensors = [
            {"name": name, "datatype": "INT64" if name == "previous" else "FP32"}
            | {"shape": [1, *x.shape], "data": x.ravel().tolist()}
            for name, x in piece.items()
        ]
        return server.send(INFER, {"inputs": tensors, "parameters": {"sequence_id": 7} | parameters})

    with in_process(tmp_path, bundle=zoo.bundle("policy")) as server:
        assert infer(frames(inputs, 0, 3), sequence_start=True)[0] == 200
        assert infer(inputs | {"previous": inputs["previous"] + 4})[0] == 400
        _, reply = infer(frames(inputs, 3))
        status, refusal = server.send("/v1/completions", {"prompt": "a"})
        assert status == 404 and "not a language model: try /v2/" in refusal["error"]["message"]
    got = {
        x["name"]: np.array(x["data"], types[x["datatype"]]).reshape(x["shape"][1:]) for x in reply["outputs"]
    }
    assert_same(got, offline(module, inputs))


@pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="needs tensorrt-rtx-cu13")
@pytest.mark.parametrize(
    ("check", "names"),
    [
        ("nodes", ["policy"]),
        ("cut", ["policy"]),
        *(pytest.param(check, zoo.MAKERS, marks=pytest.mark.large) for check in ("nodes", "standard", "cut")),
    ],
)
def test_real_parser_and_builder(check, names, tmp_path):
    paths = [zoo.bundle(name, "bf16" if name == "policy" else "f32") for name in names]
    command = [sys.executable, ROOT / "tests/export/tensorrt/with_rtx.py", check, tmp_path, *paths]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("passed ") == len(paths)


def test_a_half_precision_engine(tmp_path, monkeypatch):
    path = shutil.copytree(zoo.bundle("policy", "bf16"), tmp_path / "bundle")
    standin.install(monkeypatch, "twin")
    verdict = build(path, **standin.LIMITS, timing_cache=tmp_path / "timings")
    assert verdict.status == "passed" and verdict.streamed > 1e-4  # so it did run in bf16
