"""The `mamba3` command."""

from mamba3_cli.app import main

__all__ = ["main"]
