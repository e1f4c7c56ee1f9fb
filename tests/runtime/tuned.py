"""Random adapters for a bundle, and the bundles and logits that merging them gives. Made once a test run."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

import torch

from mamba3_finetune import add_lora, merge_adapter, save_adapter
from mamba3_runtime.backends.pytorch.stored import load_language_model

# Rank and targets. "b" leaves layers alone, and "c" takes two passes of the kernels.
KINDS = {"a": (4, None), "b": (3, ["out_proj"]), "c": (20, None)}


def _folder():
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="mamba3-tuned-"))
    return Path(folder)


def write_adapter(model, folder, kind):
    with torch.random.fork_rng([]):
        torch.manual_seed(ord(kind))
        add_lora(model, KINDS[kind][0], targets=KINDS[kind][1])
        for name, parameter in model.named_parameters():
            if ".lora_B." in name:
                parameter.data.copy_(0.1 * KINDS[kind][0] ** -0.5 * torch.randn(parameter.shape))
    save_adapter(model, folder)
    return folder


@functools.cache
def adapter(bundle, kind):
    return write_adapter(load_language_model(bundle, torch.float32, None), _folder() / kind, kind)


@functools.cache
def merged_bundle(bundle, kind):
    from mamba3_export import export_checkpoint

    return export_checkpoint(bundle, _folder() / "merged", adapter=adapter(bundle, kind))


@functools.cache
def merged_model(bundle, kind):
    model = load_language_model(bundle, torch.float32, None)
    if kind:
        merge_adapter(model, adapter(bundle, kind))
    return model


@torch.no_grad()
def logits(bundle, *stages):
    """The reference's logits for the last of several (kind or None, ids), with the state carried."""
    state = None
    for kind, ids in stages:
        result, state = merged_model(bundle, kind)(torch.tensor([list(ids)]), state)
    return result[0].numpy()
