from statistics import median

import pytest
import torch
import torch.nn.functional as F

from mamba3_finetune import Batch, NextTokenLoss
from mamba3_finetune.device import DTYPES, autocast
from mamba3_finetune.language import blocks, cross_entropy
from mamba3_finetune.language.cross_entropy import head_loss
from mamba3_model.ops.reference import scan_chunked
from mamba3_plugins import training
from mamba3_plugins.cuda import compiler
from tests.finetune.helpers import small_model, text_batch
from tests.model.helpers import golden
from tests.support import CASES, GRADIENT_BOUND, error


@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradients_match_the_golden_cases(device, case):
    model, want = golden(case)
    ids = want["input_ids"].to(device)
    (loss := NextTokenLoss()(model.to(device), Batch(ids[:, :-1], ids[:, 1:]))).backward()
    assert loss.item() == pytest.approx(want["loss"].item(), rel=1e-4)
    for name, parameter in model.named_parameters():
        assert error(parameter.grad, want[f"grad.{name}"]) < GRADIENT_BOUND, name


@pytest.mark.parametrize(
    ("precision", "vocabulary", "bound"), [("f32", 1001, 1e-5), ("f16", 8200, 2e-3), ("bf16", 40, 2e-2)]
)
def test_the_head_takes_a_few_rows_at_a_time(anywhere, monkeypatch, precision, vocabulary, bound):
    monkeypatch.setattr(cross_entropy, "MAX_LOGITS", {"cpu": 1, "cuda": 1})
    seen, inner = [], cross_entropy._softmax_loss
    monkeypatch.setattr(cross_entropy, "_softmax_loss", lambda x, *a: seen.append(len(x)) or inner(x, *a))
    torch.manual_seed(0)
    values = [torch.randn(size, 8).to(DTYPES[precision]).float() for size in (37, vocabulary)]
    labels = torch.randint(vocabulary, (37,))
    labels[[0, 1, 5, 36]] = torch.tensor([0, vocabulary - 1, -100, -100])
    ours, theirs = ([x.to(place, copy=True).requires_grad_() for x in values] for place in (anywhere, "cpu"))
    with autocast(torch.device(anywhere), precision):
        got = head_loss(*ours, labels.to(anywhere))
        assert seen == [16, 16, 5]
        with torch.no_grad():
            assert head_loss(*ours, labels.to(anywhere)) == got
    want = F.cross_entropy(theirs[0] @ theirs[1].T, labels, reduction="sum")
    (3 * got).backward()
    (3 * want).backward()
    assert error(got, want) < bound
    assert all(error(a.grad, b.grad) < bound for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize(("precision", "width"), [("f32", 1032), ("f16", 16), ("bf16", 16)])
def test_fused_blocks_are_as_exact_as_the_modules(kernels, monkeypatch, precision, width):
    def run(device, precision):
        model = small_model(
            d_model=width, ssm_cfg={"layer": "Mamba3", "d_state": 8, "headdim": 8, "expand": 1}
        )
        batch = Batch(*(x.to(device) for x in text_batch(0, 3, 7)[:2]))
        with autocast(torch.device(device), precision):
            loss = NextTokenLoss()(model.to(device), batch)
        (loss * 256).backward()
        return {name: p.grad for name, p in model.named_parameters()}

    want, unfused, device, scans = run("cpu", "f32"), run("cpu", precision), kernels(), []
    monkeypatch.setattr(blocks, "scan", lambda *args: scans.append(1) or scan_chunked(*args[:4]))
    fused = run(device, precision)
    assert len(scans) == 2
    ours, theirs = ([error(got[name], want[name]) for name in want] for got in (fused, unfused))
    assert max(ours) < max(3 * max(theirs), 1e-4) and median(ours) < max(2 * median(theirs), 1e-4)


def test_a_hook_keeps_its_block_unfused(use_kernels):
    model, residual = small_model(), torch.zeros(1, 1, 16)
    use_kernels("twin")
    model.backbone.layers[0].mlp.fc1.register_forward_hook(lambda *_: None)
    assert [blocks._fusable(block, residual) for block in model.backbone.layers] == [False, True]


@pytest.mark.parametrize(
    ("arch", "dtype"), [(75, "f16"), (80, "f32"), (87, "f16"), (89, "bf16"), (90, "bf16"), (120, "bf16")]
)
def test_the_kernels_compile_without_spills(arch, dtype):
    pytest.importorskip("cuda.bindings")
    plans = [training.measure_norm(1), training.apply_factor(1), training.update_scale(), training.adamw(4)]
    plans += [training.cross_entropy(dtype, 1, 128256), training.swiglu_backward(dtype, 1, 4096)]
    plans += [training.add_norm_backward(dtype, 1, 2048, 1e-5)]
    for kernel in (launch.kernel for plan in plans for launch in plan.launches):
        code, report = compiler.compile_kernel(kernel, arch)
        assert code and " 0 bytes spill stores" in report, report
