"""One layer's scan on one device: a route chosen, checked and loaded, ready to launch at any size."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable

from mamba3_plugins.cuda.launch import Device, Plan
from mamba3_plugins.scan import backward, forward, qualify, routes
from mamba3_plugins.scan.routes import Route
from mamba3_plugins.scan.shape import LayerShape


class Scan:
    """Compiles in its constructor, so that running a plan never does. Get one from `load_scan`."""

    def __init__(
        self,
        device: Device,
        shape: LayerShape,
        dtype: str,
        route: str | None = None,
        precision: str = "highest",
    ) -> None:
        self.device, self.shape, self.dtype, self._named, self._precision = (
            device,
            shape,
            dtype,
            route,
            precision,
        )
        self.route = self._choose(training=False)
        device.load(*forward.kernels(self.route))

    def _choose(self, training: bool) -> Route:
        target, general = self.device.target, Route("general", self.shape, self.dtype)
        named = self._named and Route(self._named, self.shape, self.dtype, self._precision)
        if named and (reason := named.refusal(target, training)):
            raise ValueError(f"the {named.name} route can't run this layer: {reason}")
        if reason := general.refusal(target):
            raise ValueError(f"the kernels can't run this layer: {reason}")
        if named:
            return named
        for route in routes.admitted(self.shape, self.dtype, target, self._precision, training)[:-1]:
            if not (fault := qualify.fault(self.device, route, training)):
                return route
            message = f"the {route.name} route failed its check on {self.device.identity} ({fault})"
            warnings.warn(f"{message}; using a slower one", RuntimeWarning, stacklevel=2)
        return general

    def forward(
        self, batch: int, time: int, packed: bool = False, rings: bool = False, stateless: bool = False
    ) -> Plan:
        """Run it with `proj`, `params`, `out`, a pool and the rows' places: see PoolArgs in layer.cuh."""
        return forward.plan(self.route, self.device.target, batch, time, packed, rings, stateless)

    def backward(self, batch: int, time: int, packed: bool = False, stateless: bool = False) -> Plan:
        """Compiles on its first call, so that inference never pays for it. See backward.cuh."""
        return backward.plan(self._backward_route, self.device.target, batch, time, packed, stateless)

    @functools.cached_property
    def _backward_route(self) -> Route:
        route = self._choose(training=True)
        self.device.load(*backward.kernels(route).values())
        return route


def load_scan(
    device: Device, shape: LayerShape, dtype: str, precision: str = "highest", route: str | None = None
) -> Scan:
    """The route that is named here or by MAMBA3_ROUTE, or else the best. `precision` counts only for f32."""
    route = route or os.environ.get("MAMBA3_ROUTE") or None
    return _load(device, shape, dtype, route, precision if dtype == "f32" else "highest")


_load: Callable[..., Scan] = functools.cache(Scan)
