"""The models that a server has, which are the base and each adapter, and Triton's calls that change them."""

from __future__ import annotations

import asyncio
import logging
import os
import reprlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, ConfigDict
from starlette.exceptions import HTTPException

from mamba3_files.adapters import CONFIG
from mamba3_runtime.errors import StreamError
from mamba3_runtime.scheduling import Scheduler
from mamba3_runtime.server.protocol import parse, respond
from mamba3_runtime.server.sequences import Sequences
from mamba3_runtime.updating.adapters import Adapter

VERSION = "1"
_log = logging.getLogger("mamba3_runtime.server")


@dataclass(frozen=True)
class Folders:
    """The only places that clients can have a server load from. A client gives a name, never a path."""

    bundle: str | os.PathLike[str] | None = None  # what the base model is reloaded from
    adapters: Mapping[str, str | os.PathLike[str]] = field(default_factory=dict)
    adapter_dir: str | os.PathLike[str] | None = None  # each adapter in it has its folder's name

    def list_adapters(self) -> dict[str, str | os.PathLike[str]]:
        """Leaves out hidden folders, which may be half written, and links that lead out of `adapter_dir`."""
        found: dict[str, str | os.PathLike[str]] = {}
        if self.adapter_dir is not None:
            root = Path(self.adapter_dir).expanduser().resolve()
            for entry in sorted(root.iterdir()):
                folder = Path(os.path.realpath(entry))
                if (
                    not entry.name.startswith(".")
                    and root in folder.parents
                    and os.path.isfile(folder / CONFIG)
                ):
                    found[entry.name] = folder
        return found | dict(self.adapters)


class _Parameters(BaseModel):
    model_config = ConfigDict(extra="forbid")  # such as a config or files, which Triton would take
    keep_state: bool | None = None
    unload_dependents: bool = False  # tritonclient always sends it


class _Change(BaseModel):
    model_config = ConfigDict(extra="forbid")
    parameters: _Parameters = _Parameters()


class _Index(BaseModel):
    ready: bool = False


class Models:
    def __init__(
        self, scheduler: Scheduler, name: str, sequences: Sequences, folders: Folders | None
    ) -> None:
        self._scheduler, self._name, self._sequences, self._folders = scheduler, name, sequences, folders
        self._change: Future | None = None
        if name in scheduler.runtime.adapters or (folders and name in folders.adapters):
            raise ValueError(f"the model and an adapter are both named {name!r}: rename one")

    def add_routes(self, app: FastAPI) -> None:
        app.add_route("/v2/repository/index", self.repository, ["POST"])
        app.add_route("/v2/repository/models/{model}/load", self.load, ["POST"])
        app.add_route("/v2/repository/models/{model}/unload", self.unload, ["POST"])

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self._name, *self._scheduler.runtime.adapters]))

    def adapter_for(self, model: str | None) -> Adapter | None:
        """The model's adapter as it is now, for the whole of one request. The base model has none."""
        if model is None or model == self._name:
            return None
        try:
            return self._scheduler.runtime.find_adapter(model)
        except ValueError:
            known = ", ".join(map(repr, self.names[:16]))
            raise HTTPException(
                404, f"there is no model {reprlib.repr(model)}: this server has {known}"
            ) from None

    async def repository(self, request: Request) -> Response:
        states = dict.fromkeys(self.names, "READY")
        if self._folders and not parse(_Index, request.state.resources.body or b"{}").ready:
            found = await asyncio.to_thread(self._folders.list_adapters)
            states |= {name: "UNAVAILABLE" for name in found if name not in states and name.isprintable()}
        return respond([{"name": name, "version": VERSION, "state": state} for name, state in states.items()])

    async def load(self, request: Request) -> Response:
        folders, name, keep_state = self._allowed(), request.path_params["model"], _keep_state(request)
        if name != self._name:
            if (folder := (await asyncio.to_thread(folders.list_adapters)).get(name)) is None:
                raise HTTPException(404, f"the server's folders have no adapter {reprlib.repr(name)}")
            await self._make(lambda: self._scheduler.load_adapter(name, folder, keep_state=bool(keep_state)))
        elif (bundle := folders.bundle) is None:
            raise HTTPException(403, "this server has no folder to reload its model from")
        elif keep_state is None and (count := len(self._sequences.sessions())):
            raise HTTPException(
                409,
                f"{count} sequences are open: add the query parameter keep_state=true to carry their state "
                "over to the new weights, which is an approximation, or keep_state=false to end them",
            )
        else:
            await self._make(lambda: self._scheduler.reload(bundle, keep_state=bool(keep_state)))
        _log.info("Loaded %s", name)
        return Response()

    async def unload(self, request: Request) -> Response:
        self._allowed()
        if self.adapter_for(name := request.path_params["model"]) is None:
            raise ValueError(
                f"{name!r} is the base model, which stays loaded: only an adapter can be unloaded"
            )
        await self._make(lambda: self._scheduler.unload_adapter(name))
        self._sequences.discard_model(name)
        _log.info("Unloaded %s", name)
        return Response()

    def _allowed(self) -> Folders:
        if self._folders is None:
            raise HTTPException(403, "changing models is off: start the server with --allow-reload and a key")
        return self._folders

    async def _make(self, start: Callable[[], Future]) -> None:
        """A change goes on if its client leaves."""
        if self._change and not self._change.done():
            raise HTTPException(409, "another change of models is under way: try again later")
        self._change = start()
        try:
            await asyncio.wrap_future(self._change)
        except StreamError:
            raise
        except TimeoutError as error:
            raise HTTPException(503, str(error)) from None
        except (OSError, RuntimeError) as error:
            raise ValueError(str(error)) from None


def _keep_state(request: Request) -> bool | None:
    """From the query, which is all that tritonclient can add to, or else from the body's parameters."""
    in_body = parse(_Change, request.state.resources.body or b"{}").parameters.keep_state
    given = {(key, value.lower()) for key, value in request.query_params.multi_items()}
    if len(given) > 1 or not given <= {("keep_state", "true"), ("keep_state", "false")}:
        raise ValueError("the only query parameter is keep_state, which is true or false")
    return given.pop()[1] == "true" if given else in_body
