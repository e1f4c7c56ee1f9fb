"""Reports whether the kernels can run on this machine. Nothing here raises or makes a CUDA context."""

from __future__ import annotations

from mamba3_plugins.cuda import cache, compiler, driver
from mamba3_plugins.cuda.launch import Target
from mamba3_plugins.scan.routes import MIN_ARCH


def _gpus() -> list[tuple[str, Target]]:
    return [driver.inspect(driver.call("cuDeviceGet", i)) for i in range(driver.call("cuDeviceGetCount"))]


def unavailable() -> str | None:
    """Why the kernels can't run here, or None if they can."""
    try:
        gpus, supported = _gpus(), driver.call("cuDriverGetVersion") // 1000
        if int(compiler.version().split(".")[0]) > supported:
            return f"NVRTC {compiler.version()} is too new for a CUDA {supported} driver: {compiler.INSTALL}"
    except (ImportError, RuntimeError) as error:
        return str(error)
    if not any(target.arch >= MIN_ARCH for _, target in gpus):
        return f"no GPU of sm_{MIN_ARCH} or later was found"
    return None


def describe() -> list[str]:
    """One line each for the compiler, the driver, every GPU and the cache."""
    lines = []
    try:
        lines.append(f"NVRTC {compiler.version()}")
    except ImportError as error:
        lines.append(str(error))
    try:
        version = driver.call("cuDriverGetVersion")
        lines.append(f"driver for CUDA {version // 1000}.{version % 1000 // 10}")
        lines += [f"{name}: sm_{t.arch}, {t.multiprocessors} multiprocessors" for name, t in _gpus()]
    except (ImportError, RuntimeError) as error:
        lines.append(str(error))
    return [*dict.fromkeys(lines), f"cache in {cache.folder()}"]
