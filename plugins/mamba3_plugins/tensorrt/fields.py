"""The plugin's name and its one field, which are the same in an ONNX graph and in an engine."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass

from mamba3_plugins.cuda.launch import dtype_constant
from mamba3_plugins.scan.shape import LayerShape

NAME, VERSION, NAMESPACE = "Mamba3Scan", "1", "mamba3"
FIELD = "layer"  # JSON text, since ONNX would round a float and parsers disagree on the width of an integer
KERNEL_VERSION = 1  # of what the kernels read: the inputs' order, the parameter vector and the pool
POOL_WORDS = 6  # in a row of `pools`: see `struct Pool` in layer.cuh


@dataclass(frozen=True)
class Layer:
    shape: LayerShape
    dtype: str
    pool: int  # its row of `pools`
    # Only in an engine: the workspace sizes reported to the builder, for two token counts.
    workspace: tuple[int, ...] = ()

    def encode(self) -> str:
        return json.dumps({"kernel_version": KERNEL_VERSION, **dataclasses.asdict(self)})

    @classmethod
    def decode(cls, data: bytes) -> Layer:
        try:
            record = json.loads(data.rstrip(b"\0"))
            if (version := record["kernel_version"]) == KERNEL_VERSION:
                dtype_constant(record["dtype"])
                shape = LayerShape(**record["shape"])
                return cls(shape, record["dtype"], int(record["pool"]), tuple(record["workspace"]))
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(
                f"a {NAME} node's field {FIELD!r} is damaged ({error!r}): export again"
            ) from None
        raise ValueError(
            f"a {NAME} node has kernel version {version}, and this release has {KERNEL_VERSION}: "
            "export and build again with this release, or install the one that made it"
        )
