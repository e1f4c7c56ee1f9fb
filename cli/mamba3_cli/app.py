"""The commands, and the one place where an error becomes a message and an exit code."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from mamba3_cli import (
    bench,
    build,
    chat,
    doctor,
    eval,
    export,
    finetune,
    generate,
    merge,
    native,
    onnx,
    serve,
    terminal,
    triton,
    verify,
)

# The extra that installs each optional module.
_EXTRAS = {"torch": "export", "onnx": "export", "onnx_ir": "export", "onnxscript": "export"}
_EXTRAS |= {"pyarrow": "finetune", "onnxruntime": "onnxruntime", "cuda": "cuda"}
_EXTRAS |= dict.fromkeys(("fastapi", "starlette", "pydantic", "uvicorn", "prometheus_client"), "serve")

app = typer.Typer(
    no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
)
_MODELS = (export, build, verify, generate, chat, bench, finetune, eval, merge)
for _module in (*_MODELS, onnx, native, serve, triton, doctor):
    app.command(_module.__name__.rpartition(".")[2], cls=getattr(_module, "Command", None))(_module.command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print("mamba3-runtime", doctor.installed_version("mamba3-runtime"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Export, stream and finetune Mamba-3 models, on a CPU or a GPU."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit. With MAMBA3_DEBUG=1, errors keep their traceback."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reports its use by default
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write characters that the locale lacks
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        try:
            app(args=arguments, prog_name="mamba3")
        except (ValueError, OSError, ImportError, RuntimeError, MemoryError) as error:
            if os.environ.get("MAMBA3_DEBUG") == "1":
                raise
            message = _explain(error, sys.argv[1:] if arguments is None else arguments)
            print(f"error: {terminal.harmless(message)}", file=sys.stderr)  # it may quote a model's files
            sys.exit(1)


def _explain(error: Exception, arguments: Sequence[str]) -> str:
    if isinstance(error, ModuleNotFoundError) and (module := (error.name or "").partition(".")[0]) in _EXTRAS:
        training = module == "torch" and any(name in arguments[:1] for name in ("finetune", "eval", "merge"))
        extra = "finetune" if training else _EXTRAS[module]
        return f"{module} is not installed: pip install 'mamba3-runtime[{extra}]'"
    if isinstance(error, MemoryError):
        return "out of memory: close other programs, or use a smaller model"
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__
