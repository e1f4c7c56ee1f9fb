import pytest
import torch
import torch.nn.functional as F

from mamba3_model import LayerState, Mamba3LM
from mamba3_model.ops.reference import scan_chunked, scan_sequential
from tests.model.helpers import assert_states_close, golden
from tests.support import CASES, GOLDEN, GRADIENT_BOUND, LOGITS_BOUND, STATE_BOUND, error


def expected_state(want, layer):
    return [want[f"state.{layer}.{part}"] for part in LayerState._fields]


@pytest.mark.parametrize("form", [scan_sequential, scan_chunked])
@pytest.mark.parametrize("case", CASES)
def test_logits_loss_gradients_and_states(case, form, monkeypatch):
    monkeypatch.setattr("mamba3_model.layers.mixer.scan", lambda *arguments: form(*arguments[:5]))
    model, want = golden(case)
    ids = want["input_ids"]
    logits, state = model(ids)
    loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()

    assert error(logits, want["logits"]) < LOGITS_BOUND["f32"]
    assert loss.item() == pytest.approx(want["loss"].item(), rel=1e-5)
    for layer, got in enumerate(state):
        assert_states_close(got, expected_state(want, layer), STATE_BOUND["f32"])
    gradients = {f"grad.{name}": parameter.grad for name, parameter in model.named_parameters()}
    assert gradients.keys() == {name for name in want if name.startswith("grad.")}
    for name, gradient in gradients.items():
        assert error(gradient, want[name]) < GRADIENT_BOUND, name


@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_half_precision(case, name, dtype):
    model, want = golden(case, dtype)
    logits, state = model(want["input_ids"])
    assert logits.dtype == dtype
    assert {part.dtype for layer in state for part in layer} == {torch.float32}
    assert error(logits, want["logits"]) < LOGITS_BOUND[name]
    assert_states_close(state[0], expected_state(want, 0), STATE_BOUND[name])


@pytest.mark.parametrize(("case", "wrong"), [("siso", "softplus"), ("siso-softplus", "heavy_tail")])
def test_the_other_form_of_a_is_another_model(case, wrong):
    _, want = golden(case)
    model = Mamba3LM.from_pretrained(GOLDEN / case, a_activation=wrong)
    assert error(model(want["input_ids"]).logits, want["logits"]) > 0.1


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_streamed_in_pieces(case):
    model, want = golden(case)
    state, pieces = None, []
    for ids in want["input_ids"].split([1, 15, 0, 1, 65, 68], 1):
        logits, state = model(ids, state)
        pieces.append(logits)
    assert error(torch.cat(pieces, 1), want["logits"]) < LOGITS_BOUND["f32"]
    assert_states_close(state[1], expected_state(want, 1), STATE_BOUND["f32"])
