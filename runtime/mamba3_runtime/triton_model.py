"""A `Runtime` as a model of Triton's Python back end. The model.py that `mamba3 triton` writes imports this.

With Triton's `direct` strategy a sequence keeps one slot, which is its request's place in every batch. So
each slot has one stream, and Triton alone decides when a sequence ends, expires or is cancelled. A table by
sequence id would leak the expired ones, and would mix two sequences when a client reuses an id at once.

Tensors pass through DLPack, since the NumPy conversions of Triton 24.10 are wrong with NumPy 2.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from mamba3_runtime.bundle.manifest import LANGUAGE_MODEL
from mamba3_runtime.errors import NonFiniteError, StreamError
from mamba3_runtime.streams.framing import join
from mamba3_runtime.streams.runtime import Runtime
from mamba3_runtime.streams.stream import Stream


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        config, is_gpu = json.loads(args["model_config"]), args["model_instance_kind"] == "GPU"
        if config.get("sequence_batching", {}).get("direct") is None:
            raise ValueError("the model's config must have sequence_batching with the direct strategy")
        self._runtime = Runtime.load(
            Path(args["model_repository"], args["model_version"], "bundle"),
            config["parameters"]["backend"]["string_value"],
            config["max_batch_size"],
            device=f"cuda:{args['model_instance_device_id']}" if is_gpu else "cpu",
        )
        self._streams = [self._runtime.open() for _ in range(self._runtime.max_streams)]
        self._owners: dict[int, int | str] = {}  # the id of the sequence in each slot

    def execute(self, requests: list[Any]) -> list[Any]:
        results: dict[Stream, Any] = {}
        batches: dict[bool, dict[Stream, Any]] = {False: {}, True: {}}  # by `last_only`
        ending = []
        for slot, request in enumerate(requests):
            if _array(request, "READY").item():  # the others stand in for idle slots
                stream = self._streams[slot]
                try:
                    self._claim(slot, request)
                    batches[_last_only(request)][stream] = self._inputs(request)
                    if request.flags() & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
                        ending.append(stream)
                except (ValueError, StreamError) as error:
                    results[stream] = error
        streams = self._streams[: len(requests)]
        try:
            for last_only, batch in batches.items():
                results |= self._feed(batch, last_only) if batch else {}
            for stream in ending:
                results[stream] = self._flush(stream, results[stream], stream in batches[True])
            return [self._response(results.get(stream, {})) for stream in streams]
        except Exception:  # every request will fail, though some sequences may have advanced
            for slot, stream in enumerate(streams):
                if stream in batches[False] or stream in batches[True]:
                    del self._owners[slot]
            raise

    def finalize(self) -> None:
        self._runtime.close()

    def _claim(self, slot: int, request: Any) -> None:
        sequence = request.correlation_id()
        if request.flags() & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
            self._owners[slot] = sequence
            self._streams[slot].reset()
        elif self._owners.get(slot) != sequence:
            raise StreamError(f"sequence {sequence!r} has no state here: send it again from its start")

    def _inputs(self, request: Any) -> Any:
        arrays = {spec.name: _array(request, spec.name) for spec in self._runtime.inputs}
        return arrays["input_ids"] if self._runtime.manifest.kind == LANGUAGE_MODEL else arrays

    def _feed(self, batch: dict[Stream, Any], last_only: bool) -> dict[Stream, Any]:
        """Each stream's outputs, or its error."""
        try:
            return self._runtime.feed(batch, last_only=last_only)
        except NonFiniteError as error:
            return dict.fromkeys(error.streams, error) | error.results
        except (ValueError, StreamError) as error:
            if len(batch) == 1:
                return dict.fromkeys(batch, error)
        # A refused call changes no stream, so only the request that is at fault need fail.
        return {x: self._feed({x: inputs}, last_only)[x] for x, inputs in batch.items()}

    def _flush(self, stream: Stream, result: Any, last_only: bool) -> Any:
        """A sequence's last result, with the outputs that were waiting for later input."""
        manifest = self._runtime.manifest
        if isinstance(result, Exception) or not manifest.framing or manifest.whole_calls:
            return result
        try:
            return join(self._runtime.outputs, [result, stream.flush()], last_only)
        except (ValueError, StreamError) as error:
            return error

    def _response(self, result: Any) -> Any:
        if isinstance(result, Exception):
            return triton.InferenceResponse(
                [], triton.TritonError(str(result), triton.TritonError.INVALID_ARG)
            )
        arrays = result if isinstance(result, dict) else {"logits": result}
        return triton.InferenceResponse([_tensor(name, x[None]) for name, x in arrays.items()])


def _tensor(name: str, array: np.ndarray) -> Any:
    """Triton's DLPack refuses an array that is strided or empty."""
    array = np.ascontiguousarray(array)
    return triton.Tensor.from_dlpack(name, array) if array.size else triton.Tensor(name, array)


def _array(request: Any, name: str) -> np.ndarray:
    """An input without its batch axis."""
    return np.from_dlpack(triton.get_input_tensor_by_name(request, name))[0, ...]


def _last_only(request: Any) -> bool:
    if type(value := json.loads(request.parameters()).get("last_only", False)) is not bool:
        raise ValueError(f"the parameter last_only must be true or false, not {value!r}")
    return value
