"""The plugin's name and its field `layer`, which are the same in an ONNX graph and in an engine."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass

from mamba3_plugins.cuda.launch import dtype_constant
from mamba3_plugins.scan.shape import LayerShape

NAME, VERSION, NAMESPACE = "Mamba3Scan", "1", "mamba3"
FIELD = "layer"  # JSON text, since ONNX would round a float and parsers disagree on the width of an integer
CODE = "code"  # a second field, only in an engine, for the native library: see program.py
KERNEL_VERSION = 1  # of what the kernels read: the inputs' order, the parameter vector and the pool
POOL_WORDS = 6  # in a row of `pools`: see `struct Pool` in layer.cuh


@dataclass(frozen=True)
class Layer:
    shape: LayerShape
    dtype: str
    pool: int | None  # its row of `pools`, or None if the node takes its state in and gives it out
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
                shape, pool, workspace = LayerShape(**record["shape"]), record["pool"], record["workspace"]
                if any(type(x) is not int or x < 0 for x in (0 if pool is None else pool, *workspace)):
                    raise ValueError("its pool and workspace must be whole numbers, and not negative")
                return cls(shape, record["dtype"], pool, tuple(workspace))
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(
                f"a {NAME} node's field {FIELD!r} is damaged ({error!r}): export again"
            ) from None
        raise ValueError(
            f"a {NAME} node has kernel version {version}, and this release has {KERNEL_VERSION}: "
            "export and build again with this release, or install the one that made it"
        )
