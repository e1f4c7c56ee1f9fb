"""A bundle's TensorRT engine: build it, run it against the expected outputs, and only then keep it."""

from __future__ import annotations

import hashlib
import logging
import os
import re
from pathlib import Path
from typing import Any

import mamba3_plugins
from mamba3_export.checks.verification import STREAMS, Verdict, judge
from mamba3_export.tensorrt.limits import fault_at_limits
from mamba3_export.tensorrt.plan import BuildError, Profile, Progress, make_plan
from mamba3_files.atomic import atomic_file, recover, scratch_folder
from mamba3_plugins.cuda import cache, driver
from mamba3_plugins.cuda.driver import entered
from mamba3_plugins.cuda.queues import Queue
from mamba3_plugins.tensorrt import library, plugin
from mamba3_runtime import BackendUnavailableError, NonFiniteError, Runtime
from mamba3_runtime.backends.trt import TrtBackend
from mamba3_runtime.bundle.engines import GRAPHS, PREFILL, Limits, Origin, input_shapes, write_engine
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import ENGINE, ENGINE_RECORD, EXPECTED, GRAPH, MANIFEST, WEIGHTS, Manifest
from mamba3_runtime.text.sampling import is_whole

_log = logging.getLogger("mamba3_export")


def build(
    bundle: str | os.PathLike[str],
    *,
    max_batch: int = Limits.max_batch,
    prefill_batch: int = Limits.prefill_batch,
    prefill_tokens: int = Limits.prefill_tokens,
    workspace_mib: int | None = None,
    timing_cache: str | os.PathLike[str] | None = None,
    rtx: bool = False,
    device: str = "cuda",
    progress: Progress | None = None,
    output: str | os.PathLike[str] | None = None,
    state_io: bool = False,
) -> Verdict:
    """Build a TensorRT engine for this GPU, check it, and add it to the bundle in place of any earlier one.

    Args:
        bundle: A folder that `export` wrote.
        max_batch, prefill_batch, prefill_tokens: The most streams in a decode step, and the most streams
            and tokens a stream in a prefill. They bound one run of the engine, not what a `Runtime` takes.
        workspace_mib: The most scratch memory for one layer. By default, TensorRT's limit.
        timing_cache: A file that speeds up later builds. By default, one in the kernel cache.
        rtx: Use TensorRT-RTX even if TensorRT is installed.
        device: "cuda" or "cuda:N".
        progress: Called with a phase's name, its steps done and its steps in all, as TensorRT works.
        output: Write the engine to this file, for a program of your own, and leave the bundle as it is.
        state_io: Make the state inputs and outputs of the engine, as in model.onnx. It needs `output`.

    Returns:
        How close the engine came to the bundle's expected outputs.

    Raises:
        BuildError: The engine could not be built, or is wrong. Any earlier engine stays.
        BackendUnavailableError, ImportError: There is no usable GPU, or no TensorRT.
        ValueError: An option is out of range, or the bundle is damaged.
    """
    recover(bundle)
    limits, opened = Limits(max_batch, prefill_batch, prefill_tokens), Bundle(bundle)
    if workspace_mib is not None and (not is_whole(workspace_mib) or not 1 <= workspace_mib <= 1 << 20):
        raise ValueError(f"workspace_mib must be a whole number from 1 to {1 << 20}, not {workspace_mib!r}")
    if not (named := re.fullmatch(r"cuda(?::([0-9]{1,2}))?", str(device))):
        raise ValueError(f"device must be cuda or cuda:N, not {device!r}")
    target = None if output is None else _output_file(output, opened)
    if state_io and target is None:
        raise ValueError(
            "an engine with its state as inputs and outputs is for other hosts: give --output too"
        )
    name = library.RTX if rtx else library.builder()
    trt = library.load(name)
    if reason := mamba3_plugins.unavailable():
        hint = "" if rtx or name == library.FULL else f" (and to get TensorRT: {library.install_command()})"
        raise BackendUnavailableError(f"an engine is built on the GPU that will run it, and {reason}{hint}")
    if target is None and not os.access(opened.path, os.W_OK):
        raise PermissionError(f"{opened.path} can't be written, and the engine goes there: build on a copy")
    queue = Queue(int(named[1]) if named[1] else None)
    origin = Origin.here(opened, name, queue)
    checked = opened.tensors(EXPECTED)[0][opened.manifest.timed_input].shape[1]
    if opened.manifest.whole_calls and limits.profiles(opened.manifest)[PREFILL][-1].time < checked:
        raise ValueError(
            f"prefill_tokens must be at least {checked}: this module's calls can't be cut, and the engine is "
            "checked on one of that length"
        )

    _log.info("Building %s with %s", opened.path / GRAPHS[name], origin)
    with entered(queue.context), scratch_folder(target.parent if target else opened.path) as private:
        graph = opened.copy(GRAPHS[name], private)
        opened.copy(WEIGHTS, private)
        is_bf16, has_bf16 = opened.manifest.dtype == "bf16", driver.current().target.arch >= 80
        if opened.manifest.quantization:
            from mamba3_export.tensorrt.quantized import repack  # imports onnx-ir, which is optional

            repack(graph, opened.manifest, has_bf16)
        if name == library.FULL:
            if is_bf16 and not has_bf16:
                raise BuildError(f"TensorRT has no bf16 on {origin.gpu}: export with --dtype f16 or f32")
            plugin.register(trt)
            if state_io:
                from mamba3_export.tensorrt.state_io import expose_state  # imports onnx-ir, which is optional

                expose_state(graph, opened.manifest)
        elif is_bf16 and has_bf16:
            from mamba3_export.tensorrt.rtx import multiply_in_bf16

            multiply_in_bf16(graph)
        plan = make_plan(
            trt,
            graph,
            profiles(opened.manifest, GRAPH if state_io else graph.name, limits),
            workspace=None if workspace_mib is None else int(workspace_mib) << 20,
            # RTX compiles its kernels when an engine is loaded, and times nothing here.
            timing_cache=_timings(origin, timing_cache) if name == library.FULL else None,
            progress=progress,
        )
    verdict = _check(opened, queue, origin, limits, plan, state_io)
    if target is None:
        write_engine(opened, origin, limits, plan)
    else:
        with atomic_file(target) as temporary:
            temporary.write_bytes(plan)
    return verdict


def _output_file(output: str | os.PathLike[str], bundle: Bundle) -> Path:
    """Refuses a bad path before the build, which takes minutes."""
    path = Path(output).expanduser().resolve()
    if path.is_dir():
        raise IsADirectoryError(f"{output} is a folder: give --output the name of a file")
    if path in {
        (bundle.path / name).resolve() for name in (*bundle.manifest.files, MANIFEST, ENGINE, ENGINE_RECORD)
    }:
        raise ValueError(f"{output} is one of the bundle's own files: give --output another name")
    return path


def _check(
    bundle: Bundle, queue: Queue, origin: Origin, limits: Limits, plan: Any, state_io: bool
) -> Verdict:
    _log.info("Checking the engine against the reference, and at its limits")
    slots = max(STREAMS, limits.max_batch, limits.prefill_batch)
    try:
        backend = TrtBackend(bundle.manifest, queue, slots, origin.library, limits, plan, state_io=state_io)
        with Runtime(bundle, backend) as runtime:
            verdict = judge(bundle, runtime)
            fault = verdict.detail
            if verdict.status == "passed":  # two runs of the engine may each be one bound off
                fault = fault_at_limits(bundle, backend, limits, 2 * (verdict.bound or 0))
    except NonFiniteError:
        fault = "it gives NaN or infinity"
    except RuntimeError as error:
        raise BuildError(f"the engine from {origin} does not run, so it was not kept: {error}") from error
    if fault:
        advice = "" if bundle.manifest.dtype == "f32" else "export with --dtype f32, or "
        raise BuildError(
            f"the engine from {origin} is wrong, so it was not kept: {fault}; "
            f"{advice}use another back end, and please report this"
        )
    return verdict


def profiles(manifest: Manifest, graph: str, limits: Limits) -> list[Profile]:
    ordered = sorted(limits.profiles(manifest).items())
    return [[input_shapes(manifest, graph, size) for size in sizes] for _, sizes in ordered]


def _timings(origin: Origin, given: str | os.PathLike[str] | None) -> Path:
    if given is not None:
        return Path(given).expanduser()
    return cache.folder() / f"timings-{hashlib.sha256(str(origin).encode()).hexdigest()[:16]}"
