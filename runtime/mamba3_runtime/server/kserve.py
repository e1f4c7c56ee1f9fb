"""The KServe v2 routes. The manifest says what the tensors are."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Mapping
from importlib import metadata
from typing import Any
from weakref import WeakValueDictionary

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from mamba3_runtime.bundle.manifest import LANGUAGE_MODEL, TensorSpec
from mamba3_runtime.scheduling import Scheduler
from mamba3_runtime.server import wire
from mamba3_runtime.server.models import VERSION, Models
from mamba3_runtime.server.protocol import MAX_JSON_VALUES, Limits, respond, respond_health
from mamba3_runtime.server.sequences import NAMESPACE, Key, Sequences
from mamba3_runtime.streams.tensors import check_inputs, count_values, size_in_bytes

_SEQUENCE_ID = re.compile(rb'"sequence_id"\s{0,64}:\s{0,64}([^\s,}]{0,128})')
_JSON_VALUE_BYTES = 24
_COPY_SPEEDUP = 64  # binary data is only copied, so this many bytes of it count as one of JSON
_PLATFORM = "mamba3-runtime"


class KServe:
    def __init__(self, scheduler: Scheduler, models: Models, limits: Limits, sequences: Sequences) -> None:
        self._scheduler, self._models, self._limits, self._sequences = scheduler, models, limits, sequences
        self._manifest = scheduler.runtime.manifest.public
        self._version = next((found.version for found in metadata.distributions(name=_PLATFORM)), "unknown")
        self._arrivals: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()

    def add_routes(self, app: FastAPI) -> None:
        app.add_route("/v2", self.server_metadata)
        for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
            app.add_route(f"{model}/infer", self.infer, ["POST"])
            app.add_route(model, self.model_metadata)
            app.add_route(f"{model}/config", self.model_config)
            app.add_route(f"{model}/ready", self.model_ready)

    async def server_metadata(self, request: Request) -> Response:
        extensions = ["sequence", "sequence(string_id)", "binary_tensor_data", "model_configuration"]
        extensions.append("model_repository")
        return respond({"name": _PLATFORM, "version": self._version, "extensions": extensions})

    async def model_ready(self, request: Request) -> Response:
        name = self._check_model(request)
        return respond_health("ready", self._scheduler, name=name)

    async def model_metadata(self, request: Request) -> Response:
        name = self._check_model(request)
        inputs, outputs = self._describe_tensors("datatype", "shape")
        head = {"name": name, "versions": [VERSION], "platform": _PLATFORM}
        return respond(head | {"inputs": inputs, "outputs": outputs})

    async def model_config(self, request: Request) -> Response:
        name = self._check_model(request)
        inputs, outputs = self._describe_tensors("data_type", "dims", prefix="TYPE_")
        batching = {"max_sequence_idle_microseconds": int(min(1e6 * self._limits.idle_seconds, 2**53))}
        head = {"name": name, "platform": _PLATFORM, "max_batch_size": 0}
        return respond(head | {"input": inputs, "output": outputs, "sequence_batching": batching})

    async def infer(self, request: Request) -> Response:
        name = self._check_model(request)
        manifest, resources = self._manifest, request.state.resources
        body, json_length = resources.body, request.headers.get(wire.JSON_LENGTH)
        work = wire.json_size(body, json_length)
        # A sequence's small request must not overtake its large one while that is parsed in a thread.
        found = _SEQUENCE_ID.search(body, 0, work)
        async with self._arrivals.setdefault(bytes(found[1]) if found else object(), asyncio.Lock()):
            message, arrays = await resources.compute(work, wire.decode, body, json_length, manifest.inputs)
        options, wanted = message.parameters, wire.wanted_outputs(message, manifest.outputs)
        bare = manifest.kind == LANGUAGE_MODEL  # it takes and gives one array, and others a dict
        inputs, length = check_inputs(manifest, arrays[manifest.inputs[0].name] if bare else arrays)
        self._limits.check_tokens(length)
        size, json_size = self._check_outputs(wanted, length, options.last_only)
        resources.reserve(3 * size_in_bytes(manifest.inputs, length) + size + json_size)  # inputs are copied

        head: dict[str, Any] = {"model_name": name, "model_version": VERSION}
        if message.id is not None:
            head["id"] = message.id
        adapter = self._models.adapter_for(name)
        key = Key(request.scope.get(NAMESPACE, ""), options.sequence_id, adapter.name if adapter else "")
        if not key.id:
            result = await self._scheduler.feed(inputs, last_only=options.last_only, adapter=adapter)
        elif key.namespace is None:
            raise ValueError("a sequence's requests need an x-session-id header to find their replica")
        else:
            result, length = await self._sequences.feed(key, inputs, length, options, adapter)
            head["parameters"] = {"sequence_id": key.id, "sequence_length": length}
        outputs = {manifest.outputs[0].name: result} if bare else result
        work = size // _COPY_SPEEDUP + json_size
        try:
            return await resources.compute(work, wire.encode, head, wanted, outputs)
        except asyncio.CancelledError:  # the client gets no result, and a retry would feed the input twice
            self._sequences.discard(key)
            raise

    def _check_model(self, request: Request) -> str:
        self._models.adapter_for(name := request.path_params["model"])
        if request.path_params.get("version", VERSION) != VERSION:
            raise HTTPException(404, f"model {name!r} has only version {VERSION}")
        return name

    def _check_outputs(
        self, wanted: Mapping[TensorSpec, bool], time: int, last_only: bool
    ) -> tuple[int, int]:
        """The size of the output tensors, and of the JSON for those that are not wanted as binary."""
        fix = "send fewer tokens at a time, or set the parameter last_only"
        size, limit = size_in_bytes(self._manifest.outputs, time, last_only), self._limits.response_bytes
        if size > limit:
            raise HTTPException(413, f"the outputs would take {size} bytes, and the limit is {limit}: {fix}")
        values = sum(count_values(spec, time, last_only) for spec, binary in wanted.items() if not binary)
        if values > MAX_JSON_VALUES:
            raise HTTPException(
                413,
                f"the outputs would have {values} values, and the limit in JSON is {MAX_JSON_VALUES}: "
                f"ask for binary data, {fix}",
            )
        return size, values * _JSON_VALUE_BYTES

    def _describe_tensors(self, dtype_key: str, shape_key: str, prefix: str = "") -> list[list[dict]]:
        return [
            [{"name": x.name, dtype_key: prefix + wire.datatype(x), shape_key: wire.shape(x)} for x in specs]
            for specs in (self._manifest.inputs, self._manifest.outputs)
        ]
