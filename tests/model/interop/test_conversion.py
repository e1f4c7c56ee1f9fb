import copy
import functools
import io
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from mamba3_model import Mamba3, Mamba3Softplus, convert
from mamba3_model.layers import mixer
from tests.model.interop.foreign import version
from tests.support import error

SOFTPLUS = "-rate(a)", "-F.softplus(a)"
UNKNOWN = "mamba3_siso_combined(**arguments).", "another_kernel(**arguments)."
SIZES = {"d_state": 8, "headdim": 8, "mimo_rank": 2, "ngroups": 2}


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    mixer._warn_once.cache_clear()


@pytest.mark.parametrize("is_mimo", [False, True])
def test_step_continues_a_prompt_in_the_same_tensors(is_mimo):
    layer, u = Mamba3(16, **SIZES, is_mimo=is_mimo, layer_idx=3), torch.randn(2, 7, 16)
    cache = layer.allocate_inference_cache(2, 7)
    params = SimpleNamespace(seqlen_offset=0, key_value_memory_dict={3: cache})
    layer(torch.randn(2, 3, 16), inference_params=params)  # an earlier prompt, which must leave no trace
    pieces = [layer(u[:, :4], inference_params=params)]
    y, *state = layer.step(u[:, 4], *cache)
    params.seqlen_offset = 5
    pieces += [y[:, None], layer(u[:, 5:6], inference_params=params), layer.step(u[:, 6:], *cache)[0]]
    assert error(torch.cat(pieces, 1), layer(u)) < 1e-5
    assert all(a is b is c for a, b, c in zip(cache, state, params.key_value_memory_dict[3], strict=True))
    torch.cat(pieces, 1).sum().backward()  # updating the cache spoils nothing that autograd saved
    with pytest.raises(ValueError, match=r"state\.angle must have shape \(1, "):
        layer.step(u[:1, 0], *cache)


def test_upstreams_attributes_and_cache():
    layer = Mamba3(16, 12, 3, 8, 2, dtype=torch.bfloat16)
    want = {"d_inner": 48, "nheads": 6, "num_bc_heads": 2, "mimo_rank": 1, "num_rope_angles": 3}
    want |= {"rotary_dim_divisor": 4, "split_tensor_size": 6, "d_state": 12, "A_floor": 1e-4}
    assert {name: getattr(layer, name) for name in want} == want
    cache = layer.allocate_inference_cache(5, 100)
    assert [tuple(part.shape) for part in cache] == [(5, 6, 3), (5, 6, 8, 12), (5, 1, 6, 12), (5, 6, 8)]
    assert [part.dtype for part in cache] == [torch.float32] * 2 + [torch.bfloat16] * 2
    assert layer.step(torch.randn(5, 16).bfloat16(), *cache)[0].dtype == torch.bfloat16
    layer.A_floor = 0.5
    assert layer.shape.a_floor == 0.5


def test_arguments_that_upstream_ignores_change_nothing():
    layer = Mamba3(32, bias=True, use_bias=True, norm_eps=0.1)
    assert (layer.shape, layer.in_proj.bias) == (Mamba3(32).shape, None)


def test_loading_says_when_the_form_of_a_is_in_doubt(caplog):
    torch.save(nn.Sequential(Mamba3Softplus(32)).state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for weights in (saved, dict(saved)):
        nn.Sequential(Mamba3Softplus(32)).load_state_dict(weights)
    assert not caplog.text
    nn.Sequential(Mamba3(32)).load_state_dict(saved)
    assert "heavy_tail, although the state dict records softplus" in caplog.text
    nn.Sequential(Mamba3(32)).load_state_dict(dict(saved))
    assert "heavy_tail is assumed" in caplog.text


@pytest.mark.parametrize(("form", "edit"), [("heavy_tail", ()), ("softplus", SOFTPLUS)])
@pytest.mark.parametrize("is_mimo", [False, True])
@pytest.mark.parametrize("is_outproj_norm", [False, True])
def test_convert_finds_the_form_and_keeps_the_parameters(form, edit, is_mimo, is_outproj_norm, caplog):
    options = {"is_mimo": is_mimo, "is_outproj_norm": is_outproj_norm, "A_floor": 0.2}
    layer = version(*edit)(**options)
    model = nn.Sequential(layer, nn.Sequential(layer)).eval()
    want = Mamba3(16, **SIZES, **options, a_activation=form)
    want.load_state_dict(layer.state_dict())
    before, random_state = dict(model.named_parameters()), torch.get_rng_state()
    assert convert(convert(model)) is model
    assert torch.equal(torch.get_rng_state(), random_state)
    assert type(layer) is Mamba3 and layer.shape == want.shape and not layer.B_norm.training
    assert [(n, id(p)) for n, p in model.named_parameters()] == [(n, id(p)) for n, p in before.items()]
    u = torch.randn(2, 5, 16)
    assert torch.equal(pickle.loads(pickle.dumps(model))(u), want(want(u)))
    assert not caplog.text


def test_a_subclass_that_only_adds_is_converted_and_projections_keep_their_hooks(caplog):
    class Wide(version()):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(1))

        def describe(self):
            return "wide"

    layer = Wide()
    layer.out_proj.register_forward_hook(lambda module, inputs, out: out * 0)
    assert not convert(layer)(torch.randn(1, 3, 16)).any()
    assert "gain" in layer.state_dict() and "lose the method Wide.describe" in caplog.text


def subclass(layer):
    layer.__class__ = type("Twice", (type(layer),), {"forward": lambda self, u: 2 * u})


def patch_class(layer):
    own = type(layer).forward
    type(layer).forward = functools.wraps(own)(lambda self, u: 2 * own(self, u))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (subclass, "its class Twice defines forward"),
        (patch_class, "it has a patched forward"),
        (lambda m: setattr(m, "step", print), "it has a patched step"),
        (lambda m: m.register_forward_hook(print), "it has a hook"),
        (lambda m: m.B_norm.register_forward_pre_hook(print), "B_norm has a hook"),
        (lambda m: nn.utils.parametrize.register_parametrization(m, "D", nn.Tanh()), "its class Param"),
        (lambda m: setattr(m, "C_norm", nn.LayerNorm(8)), "C_norm is a torch.*LayerNorm"),
        (lambda m: setattr(m.C_norm, "eps", 0.1), "C_norm.eps is 0.1"),
        (lambda m: setattr(m.norm, "norm_before_gate", False), "norm.norm_before_gate is False"),
        (lambda m: setattr(m, "headdim", 4), "B_bias has shape"),
        (lambda m: delattr(m, "num_bc_heads"), "it is not laid out as mamba_ssm's"),
    ],
)
def test_a_changed_layer_is_refused_and_nothing_is_converted(change, message):
    model = nn.Sequential(version()(), version()(is_outproj_norm=True))
    change(model[1])
    with pytest.raises(ValueError, match=f"cannot convert 1: {message}"):
        convert(model, "softplus")
    assert not any(isinstance(layer, Mamba3) for layer in model)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("-rate(a)", "-a.exp()", "neither heavy_tail nor softplus"),
        ('"V": x', '"V": F.silu(x)', "another V"),
        ("self.in_proj(u)", "self.in_proj(u.flip(1))", "another"),
        ("if late else y)", "if late else y) * 2", "other things to the kernel's result"),
    ],
)
def test_edited_source_is_refused(old, new, message):
    with pytest.raises(ValueError, match=message):
        convert(version(old, new)(), "heavy_tail")


def test_unknown_code_needs_the_option(caplog):
    layer = version(*UNKNOWN)()
    with pytest.raises(ValueError, match="pass a_activation="):
        convert(layer)
    assert convert(copy.deepcopy(layer), "softplus").shape.a_activation == "softplus"
    assert "could not be checked" in caplog.text
    with pytest.raises(ValueError, match=r"mine\.Mamba3 is not mamba_ssm's"):
        convert(version(*UNKNOWN, name="mine")(), "softplus")


def test_a_copy_is_converted_and_the_option_overrides_with_a_warning(caplog):
    assert convert(version(name="mine")(), "softplus").shape.a_activation == "softplus"
    assert "computed heavy_tail until now" in caplog.text
    with pytest.raises(ValueError, match=r"holds no mamba_ssm\.Mamba3"):
        convert(nn.Linear(2, 2))
