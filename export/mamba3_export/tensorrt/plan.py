"""From an ONNX file to a serialised engine: every call that we make to TensorRT's parser and builder."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mamba3_files import atomic_file
from mamba3_files.signals import held_signals
from mamba3_plugins.tensorrt import library, plugin_errors

Progress = Callable[[str, int, int], None]  # a phase's name, its steps done, and its steps in all
Profile = Sequence[Mapping[str, tuple[int, ...]]]  # the minimum, optimum and maximum shape of each input


class BuildError(RuntimeError):
    """An engine could not be built, or does not compute what the model does. It was not kept."""


def make_plan(
    trt: Any,
    graph: Path,
    profiles: Sequence[Profile],
    *,
    workspace: int | None = None,
    timing_cache: Path | None = None,
    progress: Progress | None = None,
) -> Any:
    """The engine, as a buffer of bytes. Plugins must have been registered."""
    logger = library.logger(trt)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)  # it owns the weights, so it lives until the build ends
    with plugin_errors():
        if not parser.parse_from_file(str(graph.absolute())):  # by path, to find the weights beside it
            reasons = "; ".join(parser.get_error(index).desc() for index in range(parser.num_errors))
            raise BuildError(f"TensorRT {trt.__version__} can't read {graph}: {' '.join(reasons.split())}")

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    config.max_aux_streams = 0  # all work goes on the caller's stream
    if workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace)
    for least, usual, most in profiles:
        profile = builder.create_optimization_profile()
        for name in least:
            profile.set_shape(name, least[name], usual[name], most[name])
        if config.add_optimization_profile(profile) < 0:
            raise BuildError(f"TensorRT {trt.__version__} refused the profile that ends at {dict(most)}")
    timings = _open_timings(config, timing_cache) if timing_cache else None

    # What a signal handler raised would land in one of our callbacks, where TensorRT would swallow it.
    with plugin_errors(), held_signals() as signals:
        config.progress_monitor = monitor = _monitor(trt, progress or (lambda *_: None), signals)
        plan = builder.build_serialized_network(network, config)
    if monitor.error is not None:
        raise monitor.error
    if plan is None and signals:
        raise BuildError(f"the build was stopped by signal {signals[0]}")
    if plan is None:
        raise BuildError(
            f"TensorRT {trt.__version__} could not build {graph}; its own message is above. "
            "If it ran out of memory, lower --prefill-tokens, --prefill-batch or --max-batch"
        )
    if timing_cache and timings is not None:
        try:
            with atomic_file(timing_cache) as temporary:
                temporary.write_bytes(timings.serialize())
        except OSError as error:
            warnings.warn(f"the timing cache {timing_cache} was not saved: {error}", stacklevel=2)
    return plan


def _open_timings(config: Any, path: Path) -> Any:
    """A cache that is missing, damaged or from another GPU only costs time."""
    stored = b""
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
    for data in dict.fromkeys([stored, b""]):
        timings = config.create_timing_cache(data)
        if timings is not None and config.set_timing_cache(timings, False):
            return timings
    return None


def _monitor(trt: Any, progress: Progress, signals: list[int]) -> Any:
    class Monitor(trt.IProgressMonitor):
        """Stops the build at its next step once `progress` has raised or a signal has arrived."""

        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.error: BaseException | None = None
            self._steps: dict[str, int] = {}

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            self._steps[phase_name] = num_steps
            self._report(phase_name, 0)

        def step_complete(self, phase_name: str, step: int) -> bool:
            self._report(phase_name, step + 1)
            return self.error is None and not signals

        def phase_finish(self, phase_name: str) -> None:
            self._report(phase_name, self._steps.get(phase_name, 0))

        def _report(self, phase: str, done: int) -> None:
            try:
                progress(phase, done, self._steps.get(phase, done))
            except BaseException as error:
                self.error = self.error or error

    return Monitor()
