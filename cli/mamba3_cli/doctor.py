"""`mamba3 doctor`"""

import platform
from importlib import metadata
from importlib.util import find_spec


def command() -> None:
    """Say what this machine can run, and how to get the rest."""
    import mamba3_plugins
    from mamba3_plugins.tensorrt import library
    from mamba3_runtime.backends import CANDIDATES, unavailable

    print(f"mamba3-runtime {installed_version('mamba3-runtime')}")
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")

    print("\nBack ends, in the order that `auto` tries them")
    for name, device in CANDIDATES:
        try:
            reason = unavailable(name, device)
            module = library.builder() if name == "tensorrt" and not reason else name
            status = f"no: {reason}" if reason else f"yes, with {module} {__import__(module).__version__}"
        except (ImportError, OSError, RuntimeError, AttributeError) as error:
            status = f"no: {name} is installed but does not load ({error}); reinstall it"
        print(f"  {f'{name} on {device}':<21}{status}")

    print("\nCPU kernels, for onnxruntime")
    for line in _cpu_kernels():
        print(f"  {line}")

    print("\nExport")
    missing = [name for name in ("torch", "onnx", "onnxscript", "onnxruntime") if find_spec(name) is None]
    if missing:
        print(f"  no: it needs {', '.join(missing)}: pip install 'mamba3-runtime[export]'")
    else:
        print(f"  yes, with onnx {installed_version('onnx')}")

    print("\nTensorRT")
    for line in library.describe():
        print(f"  {line}")

    print("\nCUDA kernels")
    for line in mamba3_plugins.describe():
        print(f"  {line}")


def _cpu_kernels() -> list[str]:
    """Builds them if this machine has not yet."""
    from mamba3_plugins.native.cpu import library

    try:
        return [f"yes, with {library.load().instructions} instructions"]
    except (RuntimeError, OSError) as error:
        return [
            f"no: {error}",
            "Standard operators run instead. A small model's step then takes 3 to 8 times as long, and a",
            "large 16-bit model decodes about 1.7 times more slowly, in over 3 times the memory.",
        ]


def installed_version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "(not installed: running from source)"
