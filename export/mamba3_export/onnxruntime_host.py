"""The folder from which a program without Python streams a bundle on ONNX Runtime and our CPU kernels."""

from __future__ import annotations

import math
import os
import shlex
import shutil
from pathlib import Path

from mamba3_files import atomic_folder
from mamba3_plugins.native.cpu import library
from mamba3_plugins.native.cpu.fusion import fuse_mixers
from mamba3_plugins.native.cpu.graph import for_cpu
from mamba3_runtime.backends.ort_cpu import KernelBackend, has_plugin_nodes
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import GRAPH, PLUGIN_GRAPH, WEIGHTS, Manifest

CPU_GRAPH = "model.cpu.onnx"
HEADER = "ort_api.h"


def write_host_folder(
    path: str | os.PathLike[str],
    bundle: str | os.PathLike[str] | None = None,
    instructions: str | None = None,
    compiler: str | None = None,
) -> Path:
    """Write the operator library and its header and, given a bundle, its graph and weights.

    `instructions` defaults to the widest that this processor runs. With a `compiler`, which may be for
    another machine, it defaults to the baseline. Returns the library's path.
    """
    target, opened = Path(path).expanduser(), None if bundle is None else Bundle(bundle)
    if opened is not None:
        if not has_plugin_nodes(opened.manifest):
            raise ValueError(
                f"{opened.path} has no Mamba-3 layer that carries state: run its {GRAPH} as it is"
            )
        if (target / WEIGHTS).exists() and not (target / CPU_GRAPH).exists():
            raise FileExistsError(f"{target} holds another {WEIGHTS}: give a new folder")
        KernelBackend(opened, 1, library.load()).close()  # checks the graph against the standard one
    if compiler is None:
        data = library.cached_build(instructions or library.supported_instructions()[0])
    else:
        data = library.build(instructions or "baseline", shlex.split(compiler))
    with atomic_folder(target) as folder:
        (folder / library.NAME).write_bytes(data)
        shutil.copyfile(library.SOURCES / HEADER, folder / HEADER)
        if opened is not None:
            graph = for_cpu(opened.read(PLUGIN_GRAPH), _notes(opened.manifest))
            (folder / CPU_GRAPH).write_bytes(fuse_mixers(graph))
            opened.copy(WEIGHTS, folder)
    return target / library.NAME


def _notes(manifest: Manifest) -> dict[str, str]:
    """What a program needs of the manifest, in a form that takes no JSON parser."""
    (timed,) = (spec for spec in manifest.inputs if spec.name == manifest.timed_input)
    state = [
        size
        for layer in manifest.layers
        if layer.shape is not None
        for size in (layer.rows, *map(math.prod, layer.shape.state.values()))
    ]
    return {
        "mamba3.input": timed.name,
        "mamba3.frame": " ".join(map(str, timed.shape)),
        "mamba3.output": manifest.outputs[0].name,
        "mamba3.vocab_size": str(manifest.vocab_size or 0),
        "mamba3.state": " ".join(map(str, state)),
    }
