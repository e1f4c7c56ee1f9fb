"""Continuous batching of many callers on one runtime, with back-pressure and more sessions than slots."""

from mamba3_runtime.scheduling.handles import Call, Generation
from mamba3_runtime.scheduling.jobs import OverloadedError
from mamba3_runtime.scheduling.scheduler import Scheduler, Session
from mamba3_runtime.scheduling.scores import Token

__all__ = ["Call", "Generation", "OverloadedError", "Scheduler", "Session", "Token"]
