"""Kernels and launches as plain data, and the little that a device must offer to run them."""

from __future__ import annotations

import functools
import itertools
import math
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

KERNELS = Path(__file__).parent.parent  # kernel files and their includes are named from here
ALIGNMENT = 256  # of each buffer within a workspace
MAX_BLOCKS = 2**31 - 1
isqrt = functools.singledispatch(
    math.isqrt
)  # so that tensorrt/symbolic.py can trace a plan that takes a root


@dataclass(frozen=True)
class Target:
    """What the choice of kernels may depend on."""

    arch: int  # compute capability: 90 for 9.0
    multiprocessors: int


@dataclass(frozen=True)
class Kernel:
    """One `.cu` file with its compile-time constants.

    Its entry point takes one `struct Args`, which may extend another struct. Python fills that by field name.
    Every field takes eight bytes, and is zero unless it is set.
    """

    path: str  # without the suffix, such as "dense/swiglu"
    threads: int
    shared_bytes: int
    constants: tuple[tuple[str, int | float], ...]

    @classmethod
    def of(cls, path: str, threads: int, shared_bytes: int = 0, **constants: float) -> Kernel:
        return cls(path, threads, shared_bytes, tuple(sorted(constants.items())))

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def entry(self) -> str:
        return f"mamba3_{self.name}"

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.path, self.constants))  # each launch looks its kernel up

    @property
    def source(self) -> str:
        constants = {"THREADS": self.threads, "SHARED_BYTES": self.shared_bytes, **dict(self.constants)}
        lines = [
            f"#define {name} {f'{value!r}f' if isinstance(value, float) else int(value)}"
            for name, value in constants.items()
        ]
        return "\n".join([*lines, f"#define ENTRY {self.entry}", f'#include "{self.path}.cu"', ""])

    @functools.cached_property
    def files(self) -> dict[str, str]:
        """The text of the kernel's file and of everything that it includes."""
        files, wanted = {}, [f"{self.path}.cu"]
        while wanted:
            if (name := wanted.pop()) not in files:
                files[name] = _read(name)
                wanted += re.findall(r'^#include ["<](.+)[">]', files[name], re.M)
        return files

    @functools.cached_property
    def fields(self) -> tuple[tuple[str, ...], struct.Struct]:
        """The names and binary layout of `struct Args`, read from the source so that they can't disagree."""
        text, struct_name = re.sub(r"//.*", "", "\n".join(self.files.values())), "Args"
        codes: dict[str, str] = {}
        while struct_name:
            ((struct_name, body),) = re.findall(rf"struct {struct_name}(?: : (\w+))? {{(.*?)}};", text, re.S)
            own = {}
            for kind, declarators in re.findall(r"(?:const )?(\w+)([^;]+);", body):
                for pointer, name in re.findall(r"(\*?)\s*(\w+)", declarators):
                    own[name] = "Q" if pointer else {"i64": "q", "double": "d"}[kind]
            codes = own | codes
        return tuple(codes), struct.Struct("=" + "".join(codes.values()))


@functools.cache
def _read(name: str) -> str:
    return (KERNELS / name).read_text(encoding="utf-8")


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    blocks: int
    values: Mapping[str, float] = field(default_factory=dict)  # fields of Args that this launch fixes
    overlap: bool = False  # may start before the previous launch ends: see await_previous_launch()
    shifts: Mapping[str, int] = field(default_factory=dict)  # bytes to add to pointers that are not null

    def __post_init__(self) -> None:
        if self.blocks > MAX_BLOCKS:
            raise ValueError(f"this call needs {self.blocks} blocks, past {MAX_BLOCKS}: split its batch")

    def overlaps_on(self, target: Target) -> bool:
        return self.overlap and target.arch >= 90


class Device(Protocol):
    """A place where kernels run. Addresses and streams are integers."""

    target: Target
    identity: str  # the hardware and the compiler: what a verdict on a route holds for

    def entered(self) -> AbstractContextManager[None]:
        """Make this the calling thread's device, as launches and the calls on memory need it to be."""

    def load(self, *kernels: Kernel) -> None:
        """Compile and load, unless done already."""

    def machine_code(self, kernel: Kernel) -> bytes:
        """What this device's driver loads."""

    def launch(self, launch: Launch, args: bytes, stream: int) -> None:
        """Queue a loaded kernel. Never compiles, allocates or synchronises."""

    def allocate(self, size: int) -> int: ...

    def free(self, address: int) -> None: ...

    def write(self, address: int, data: bytes) -> None:
        """Copy from the host, and wait for it."""

    def read(self, address: int, size: int) -> bytes:
        """Copy to the host, after the work on stream 0."""


@dataclass(frozen=True)
class Plan:
    """A list of launches, and the scratch buffers that they share, as sizes in bytes by field of Args."""

    launches: tuple[Launch, ...]
    scratch: Mapping[str, int] = field(default_factory=dict)

    @functools.cached_property
    def offsets(self) -> dict[str, int]:
        offsets, end = {}, 0
        for name, size in self.scratch.items():
            offsets[name], end = end, end + aligned(size)
        return offsets

    @property
    def kernels(self) -> list[Kernel]:
        return [launch.kernel for launch in self.launches]

    @functools.cached_property
    def workspace_bytes(self) -> int:
        return sum(map(aligned, self.scratch.values()))

    @functools.cached_property
    def _names(self) -> frozenset[str]:
        names = frozenset(name for kernel in self.kernels for name in kernel.fields[0])
        self._check(
            names, self.scratch, *(x.values for x in self.launches), *(x.shifts for x in self.launches)
        )
        return names

    def _check(self, names: frozenset[str], *given: Mapping[str, float]) -> None:
        if self.launches and (unknown := set().union(*given) - names):
            kernels = ", ".join(dict.fromkeys(kernel.name for kernel in self.kernels))
            raise TypeError(f"{kernels}: no parameter is named {' or '.join(sorted(unknown))}")

    def run(self, device: Device, stream: int, workspace: int = 0, **values: float) -> None:
        """Queue every launch, with `values` as fields of Args. Tensors must be aligned to 16 bytes.

        Raises TypeError, before anything is queued, for a name that none of the kernels has.
        """
        for launch, arguments in self.bind(workspace, values):
            device.launch(launch, launch.kernel.fields[1].pack(*arguments), stream)

    def bind(self, workspace: int, values: Mapping[str, Any]) -> Iterator[tuple[Launch, Iterator[Any]]]:
        """Each launch, with the fields of its Args in order."""
        self._check(self._names, values)
        values = {**{name: workspace + offset for name, offset in self.offsets.items()}, **values}
        for launch in self.launches:
            given = {**values, **launch.values}
            for name, shift in launch.shifts.items():
                given[name] = given[name] + shift if given.get(name) else 0
            yield launch, map(given.get, launch.kernel.fields[0], itertools.repeat(0))


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def aligned(size: int) -> int:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT


def dtype_constant(dtype: str) -> int:
    """The kernels' DTYPE."""
    codes = {"f32": 0, "f16": 1, "bf16": 2}
    if dtype not in codes:
        raise ValueError(f"the kernels take f32, f16 or bf16, not {dtype}")
    return codes[dtype]
