"""A bundle's TensorRT engine: build it, run it against the expected outputs, and only then keep it."""

from __future__ import annotations

import hashlib
import logging
import os
import re
import tempfile
from pathlib import Path

import mamba3_plugins
from mamba3_export.checks.verification import STREAMS, Verdict, judge
from mamba3_export.tensorrt.plan import BuildError, Profile, Progress, make_plan
from mamba3_plugins.cuda import cache, driver
from mamba3_plugins.cuda.queues import Queue, entered
from mamba3_plugins.tensorrt import library, plugin
from mamba3_runtime import BackendUnavailableError, NonFiniteError, Runtime
from mamba3_runtime.backends.trt import TrtBackend
from mamba3_runtime.bundle.engines import GRAPHS, Limits, Origin, input_shapes, write_engine
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import EXPECTED, WEIGHTS, Manifest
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
) -> Verdict:
    """Add an engine for this GPU to the bundle, in place of any earlier one, and say how close it came.

    The limits bound one run of the engine, not what a `Runtime` takes. TensorRT-RTX is used if `rtx` is set
    or it alone is installed. `progress(phase, steps done, steps in all)` is called as TensorRT works.
    """
    limits, opened = Limits(max_batch, prefill_batch, prefill_tokens), Bundle(bundle)
    if workspace_mib is not None and (not is_whole(workspace_mib) or not 1 <= workspace_mib <= 1 << 20):
        raise ValueError(f"workspace_mib must be a whole number from 1 to {1 << 20}, not {workspace_mib!r}")
    if not (named := re.fullmatch(r"cuda(?::([0-9]{1,2}))?", str(device))):
        raise ValueError(f"device must be cuda or cuda:N, not {device!r}")
    name = library.RTX if rtx else library.builder()
    trt = library.load(name)
    if reason := mamba3_plugins.unavailable():
        hint = "" if rtx or name == library.FULL else f" (and to get TensorRT: {library.install_command()})"
        raise BackendUnavailableError(f"an engine is built on the GPU that will run it, and {reason}{hint}")
    if not os.access(opened.path, os.W_OK):
        raise PermissionError(f"{opened.path} can't be written, and the engine goes there: build on a copy")
    queue = Queue(int(named[1]) if named[1] else None)
    origin = Origin.here(opened, name, queue)
    opened.check(EXPECTED)

    _log.info("Building %s with %s", opened.path / GRAPHS[name], origin)
    with entered(queue.context), tempfile.TemporaryDirectory() as private:
        graph = opened.copy(GRAPHS[name], Path(private))
        opened.copy(WEIGHTS, Path(private))
        if name == library.FULL:
            if opened.manifest.dtype == "bf16" and driver.current().target.arch < 80:
                raise BuildError(f"TensorRT has no bf16 on {origin.gpu}: export with --dtype f16 or f32")
            plugin.register(trt)
        plan = make_plan(
            trt,
            graph,
            profiles(opened.manifest, graph.name, limits),
            workspace=None if workspace_mib is None else int(workspace_mib) << 20,
            # RTX compiles its kernels when an engine is loaded, and times nothing here.
            timing_cache=_timings(origin, timing_cache) if name == library.FULL else None,
            progress=progress,
        )
    _log.info("Checking the engine against the reference")
    try:
        with Runtime(opened, TrtBackend(opened.manifest, queue, STREAMS, name, limits, plan)) as runtime:
            verdict = judge(opened, runtime)
    except NonFiniteError:
        raise _refusal(opened, origin, "it gives NaN or infinity") from None
    except RuntimeError as error:
        raise BuildError(f"the engine from {origin} does not run, so it was not kept: {error}") from error
    if verdict.status != "passed":
        raise _refusal(opened, origin, verdict.detail)
    write_engine(opened, origin, limits, plan)
    return verdict


def profiles(manifest: Manifest, graph: str, limits: Limits) -> list[Profile]:
    ordered = sorted(limits.profiles(manifest).items())
    return [[input_shapes(manifest, graph, size) for size in sizes] for _, sizes in ordered]


def _timings(origin: Origin, given: str | os.PathLike[str] | None) -> Path:
    if given is not None:
        return Path(given).expanduser()
    return cache.folder() / f"timings-{hashlib.sha256(str(origin).encode()).hexdigest()[:16]}"


def _refusal(bundle: Bundle, origin: Origin, detail: str) -> BuildError:
    advice = "" if bundle.manifest.dtype == "f32" else "export with --dtype f32, or "
    return BuildError(
        f"the engine from {origin} is wrong, so it was not kept: {detail}; "
        f"{advice}use another back end, and please report this"
    )
