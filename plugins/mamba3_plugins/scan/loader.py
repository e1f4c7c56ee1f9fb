"""One layer's scan on one device: a route chosen, checked and loaded, ready to launch at any size."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable

from mamba3_plugins.cuda.launch import Device, Plan
from mamba3_plugins.scan import backward, forward, qualify, routes
from mamba3_plugins.scan.shape import LayerShape


class Scan:
    """Compiles in its constructor, so that running a plan never does. Get one from `load_scan`."""

    def __init__(self, device: Device, shape: LayerShape, dtype: str, route: str | None = None) -> None:
        self.device, self.shape, self.dtype = device, shape, dtype
        if route is not None and (reason := routes.refusal(route, shape, dtype, device.target)):
            raise ValueError(f"the {route} route can't run this layer: {reason}")
        if reason := routes.refusal("general", shape, dtype, device.target):
            raise ValueError(f"the kernels can't run this layer: {reason}")
        self._named = route
        self.route = self._choose(training=False)
        device.load(*forward.kernels(shape, dtype, self.route))

    def _choose(self, training: bool) -> str:
        if self._named:
            return self._named
        for route in routes.admitted(self.shape, self.dtype, self.device.target)[:-1]:
            if not (fault := qualify.fault(self.device, self.shape, self.dtype, route, training)):
                return route
            message = (
                f"the {route} route failed its check on {self.device.identity} ({fault}); using a slower one"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return "general"

    def forward(self, batch: int, time: int, packed: bool = False, rings: bool = False) -> Plan:
        """Run it with `proj`, `params`, `out`, a pool and the rows' places: see PoolArgs in layer.cuh."""
        target = self.device.target
        return forward.plan(self.shape, self.dtype, target, self.route, batch, time, packed, rings)

    def backward(self, batch: int, time: int, packed: bool = False) -> Plan:
        """Compiles on its first call, so that inference never pays for it. See backward.cuh."""
        return backward.plan(
            self.shape, self.dtype, self.device.target, self._backward_route, batch, time, packed
        )

    @functools.cached_property
    def _backward_route(self) -> str:
        route = self._choose(training=True)
        self.device.load(*backward.kernels(self.shape, self.dtype, route).values())
        return route


def load_scan(device: Device, shape: LayerShape, dtype: str) -> Scan:
    """The best route, or the one that MAMBA3_ROUTE names."""
    return _load(device, shape, dtype, os.environ.get("MAMBA3_ROUTE") or None)


_load: Callable[..., Scan] = functools.cache(Scan)
