"""The few driver calls that we make, on host memory.

Work waits in its stream until something waits for it, so a missing wait or a wrong stream gives stale data.
Work needs its stream's context to be current, and a capturing stream records it.
"""

import ctypes
import functools
import itertools
import threading
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as bindings

from mamba3_plugins.cuda import arrays, driver, queues
from mamba3_plugins.scan import qualify
from tests.twin import Twin

PRIMARY = 0x1000
active = None


class QueuedTwin(Twin):
    def launch(self, launch, args, stream):
        active.submit(stream, functools.partial(super().launch, launch, args, stream))

    def allocate(self, size):
        active.refuse_in_capture()
        active.allocated.add(address := super().allocate(size))
        return address

    def free(self, address):
        active.refuse_in_capture()
        active.drain()
        active.allocated.discard(address)
        super().free(address)


TWIN = QueuedTwin()


@functools.cache
def _has_driver(api=driver.api):
    try:
        return bool(api())
    except RuntimeError:
        return False


_signatures = set()


def _check_signature(function, args):
    """With no driver, the real binding converts its arguments, and only then fails to find the library."""
    key = function, *map(type, args)
    if key not in _signatures and not _has_driver():
        _signatures.add(key)
        try:
            getattr(bindings, function)(*args)
        except (TypeError, AttributeError):
            raise
        except Exception:
            pass


class Driver:
    def __init__(self):
        self.gpu_name, self.pinned = "Twin", {}
        self.allocated, self.graphs, self.replays, self.used = set(), {}, 0, set()
        self._handles, self._thread = itertools.count(0x2000), threading.local()
        self._owners, self._pending, self._capturing = {}, {}, {}

    def call(self, function, *args):
        _check_signature(function, args)
        return getattr(self, function)(*args)

    @property
    def stack(self):
        return vars(self._thread).setdefault("stack", [])

    def submit(self, stream, work):
        assert self.stack, "no context is current"
        assert stream <= 2 or self._owners[stream] == self.stack[-1], "the stream is of another context"
        self.used.add(stream)
        self._capturing.get(stream, self._pending.setdefault(stream, [])).append(work)

    def refuse_in_capture(self):
        assert not self._capturing, "this call would end the capture"

    def drain(self):
        for stream in list(self._pending):
            self.cuStreamSynchronize(stream)

    def cuStreamSynchronize(self, stream):
        self.refuse_in_capture()
        for work in self._pending.pop(stream, ()):
            work()

    cuCtxSynchronize = drain

    def cuDriverGetVersion(self):
        return 99000

    def cuDeviceGetCount(self):
        return 1

    def cuDeviceGet(self, ordinal):
        return ordinal

    def cuDevicePrimaryCtxRetain(self, device):
        return PRIMARY

    def cuCtxGetCurrent(self):
        return self.stack[-1] if self.stack else 0

    def cuCtxGetDevice(self):
        return 0

    def cuCtxPushCurrent(self, context):
        self.stack.append(context)

    def cuCtxPopCurrent(self):
        return self.stack.pop()

    def cuStreamCreate(self, flags):
        self._owners[stream := next(self._handles)] = self.stack[-1]
        return stream

    def cuStreamGetCtx(self, stream):
        return self._owners[stream]

    def cuStreamDestroy(self, stream):
        self._owners.pop(stream, None)

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        self.refuse_in_capture()
        data = ctypes.string_at(source, size)
        self.submit(stream, lambda: ctypes.memmove(target, data, size))

    def cuMemcpyAsync(self, target, source, size, stream):
        self.submit(stream, lambda: ctypes.memmove(target, source, size))

    cuMemcpyDtoHAsync = cuMemcpyAsync

    def cuMemcpy2DAsync(self, copy, stream):
        for row in range(copy.Height):
            target, source = (
                int(copy.dstDevice) + row * copy.dstPitch,
                int(copy.srcDevice) + row * copy.srcPitch,
            )
            self.cuMemcpyAsync(target, source, copy.WidthInBytes, stream)

    def cuMemHostAlloc(self, size, flags):
        memory = np.full(size, 255, np.uint8)
        self.pinned[memory.ctypes.data] = memory
        return memory.ctypes.data

    def cuMemFreeHost(self, address):
        del self.pinned[address]

    def cuMemsetD8Async(self, address, value, size, stream):
        self.submit(stream, lambda: ctypes.memset(address, value, size))

    def cuStreamBeginCapture(self, stream, mode):
        assert stream > 2, "a default stream can't be captured"
        self._capturing[stream] = []

    def cuStreamEndCapture(self, stream):
        self.graphs[graph := next(self._handles)] = self._capturing.pop(stream)
        return graph

    def cuGraphInstantiate(self, graph, flags):
        self.graphs[executable := next(self._handles)] = self.graphs[graph]
        return executable

    def cuGraphDestroy(self, graph):
        del self.graphs[graph]

    cuGraphExecDestroy = cuGraphDestroy

    def cuGraphLaunch(self, graph, stream):
        self.replays += 1
        for work in self.graphs[graph]:
            self.submit(stream, work)


class HostView:
    """cuda-core asks the real driver about an address before it makes a capsule, so NumPy makes ours."""

    @staticmethod
    def from_dlpack(array, stream, real=arrays._strided_view):
        return real().from_dlpack(array, stream)

    @staticmethod
    def from_cuda_array_interface(array, stream):
        return np.asarray(SimpleNamespace(__array_interface__=array.__cuda_array_interface__, owner=array))


def install(monkeypatch):
    fake, destroy = Driver(), queues._destroy

    def current(ordinal=0):
        assert fake.stack, "no context is current"
        return TWIN

    monkeypatch.setitem(globals(), "active", fake)
    monkeypatch.setattr(driver, "call", fake.call)
    monkeypatch.setattr(driver, "api", lambda: bindings)
    monkeypatch.setattr(driver, "current", current)
    monkeypatch.setattr(arrays, "_strided_view", lambda: HostView)
    monkeypatch.setattr(driver, "inspect", lambda device: (fake.gpu_name, TWIN.target))
    monkeypatch.setattr(qualify, "QUALIFIED", {TWIN.identity})
    monkeypatch.setattr(queues, "primary_context", functools.cache(queues.primary_context.__wrapped__))
    # What outlives its test must not reach another driver.
    monkeypatch.setattr(queues, "_destroy", lambda *args: active is fake and destroy(*args))
    return fake
