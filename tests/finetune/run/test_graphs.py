import contextlib
import gc
from collections import OrderedDict
from unittest import mock

import pytest
import torch

from mamba3_finetune import Batch, NextTokenLoss, finetune
from mamba3_finetune.device import map_tensors
from mamba3_finetune.run import saving
from mamba3_finetune.run.graphs import Graphed
from tests.finetune.helpers import TEXT, saved_files, write_rows

CALLS = [[1], [2], [3, 4], [5], [6, 7], [8, 9]]


@pytest.fixture
def run(monkeypatch):
    """Makes CALLS on a stand-in for CUDA, and gives the number of graphs. Each must do its work once."""

    def run(optional=False, free=9, captures_that_fit=9):
        done, captures = [], []

        def work(x):
            if captures:
                assert not gc.isenabled()
                if len(graphed.graphs) >= captures_that_fit:
                    raise torch.OutOfMemoryError
                captures[0].replay = lambda: done.append(x.tolist())
            else:
                done.append(x.tolist())

        @contextlib.contextmanager
        def capture(graph, *_):
            captures.append(graph)
            try:
                yield
            finally:
                captures.clear()

        cuda = mock.MagicMock(CUDAGraph=mock.Mock, graph=capture, mem_get_info=lambda: (free, 20))
        cuda.memory_reserved, cuda.memory_allocated = lambda: 8, lambda: 3
        monkeypatch.setattr(torch, "cuda", cuda)
        graphed = Graphed(work, torch.device("cpu"), optional)
        for values in CALLS:
            graphed(torch.tensor(values))
        assert done == CALLS
        return len(graphed.graphs)

    return run


def test_each_call_works_once_and_nothing_is_collected_during_a_capture(run):
    """An earlier trainer's graphs wait for the collector, and freeing one spoils a capture."""
    assert run() == run(optional=True) == 2


def test_optional_graphs_give_way_when_memory_is_short(run):
    assert run(optional=True, free=4) == run(optional=True, captures_that_fit=1) == 0
    assert run(free=4) == 2
    with pytest.raises(torch.OutOfMemoryError):
        run(captures_that_fit=1)


def test_a_batch_keeps_its_containers():
    x = torch.ones(1)
    got = map_tensors(len, batch := [Batch(x, x), OrderedDict(b=(x, "text"), a=x.shape)])
    assert repr(got) == repr([Batch(1, 1), OrderedDict(b=(1, "text"), a=x.shape)]) and batch[1]["b"][0] is x


def test_a_cpu_runs_eagerly_unless_a_graph_is_demanded(base, text, tmp_path, mamba3):
    def train(name, *flags):
        options = ["--steps=1", "--length=16", "--held-out=0", "--device=cpu", *flags]
        return mamba3("finetune", base, "--data", text, "-o", tmp_path / name, *options)

    assert train("default")[0] == train("off", "--no-cuda-graph")[0] == 0
    assert "cuda_graph needs" in train("on", "--cuda-graph")[2]


@pytest.fixture
def replays(monkeypatch):
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(1) or replay(graph))
    return calls


@pytest.fixture
def rows(tmp_path):
    return write_rows(
        tmp_path / "rows.jsonl", [{"text": TEXT[90 * i :][: 5 + 37 * i % 200]} for i in range(40)]
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lora_rank": 4},
        {"accumulate": 3, "pack": False},
        {"accumulate": 2, "length": 32, "context": 200, "precision": "f16", "dt_max_norm": 0.01},
    ],
    ids=["full", "lora", "padded", "carried"],
)
def test_finetuning_replays_graphs_by_default_with_the_same_bits(base, rows, tmp_path, replays, options):
    options = {"steps": 30, "length": 128, "lr": 1e-2, "eval_every": 10} | options
    finetune(base, rows, tmp_path / "eager", cuda_graph=False, **options)
    assert not replays
    finetune(base, rows, tmp_path / "default", **options)
    assert len(replays) > 15 * options.get("accumulate", 1)
    assert saved_files(tmp_path / "default") == saved_files(tmp_path / "eager")


@pytest.mark.gpu
def test_an_eager_run_resumes_with_graphs(base, rows, tmp_path, replays):
    def crash(report):
        if report.updates == 4:
            raise InterruptedError

    options = {"steps": 20, "length": 32, "context": 200}
    with pytest.raises(InterruptedError):
        finetune(base, rows, tmp_path / "cut", cuda_graph=False, on_step=crash, **options)
    assert saving.read_run(tmp_path / "cut")["updates"] == 4
    finetune(base, rows, tmp_path / "cut", resume=True, **options)
    assert replays
    finetune(base, rows, tmp_path / "whole", cuda_graph=True, **options)
    assert saved_files(tmp_path / "cut") == saved_files(tmp_path / "whole")


@pytest.mark.gpu
def test_a_capture_that_runs_out_of_memory_leaves_an_eager_run(base, rows, tmp_path, replays, monkeypatch):
    def hungry(*arguments):
        if torch.cuda.is_current_stream_capturing():
            torch.empty(1 << 40, device="cuda")
        return forward(*arguments)

    finetune(base, rows, tmp_path / "eager", steps=8, cuda_graph=False)
    forward = NextTokenLoss.forward
    monkeypatch.setattr(NextTokenLoss, "forward", hungry)
    finetune(base, rows, tmp_path / "default", steps=8)
    assert not replays and saved_files(tmp_path / "default") == saved_files(tmp_path / "eager")


@pytest.mark.parametrize("options", [{}, {"pack": False}, {"context": 999}])
def test_padding_for_graphs_changes_no_loss(base, rows, tmp_path, monkeypatch, options):
    def losses(name):
        reports, shared = [], {"steps": 3, "length": 150, "held_out": 0, "lr": 1e-2, "device": "cpu"}
        finetune(base, rows, tmp_path / name, on_step=reports.append, **shared, **options)
        return [value for report in reports for value in (report.loss, report.norm)]

    tight = losses("tight")
    monkeypatch.setattr("mamba3_finetune.language.commands.can_capture", lambda device: True)
    assert losses("padded") == pytest.approx(tight, rel=1e-4)
