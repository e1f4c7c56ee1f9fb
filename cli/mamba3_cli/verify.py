"""`mamba3 verify`"""

from pathlib import Path
from typing import Annotated

import typer


def command(bundle: Annotated[Path, typer.Argument(help="A folder that `mamba3 export` wrote.")]) -> None:
    """Check a bundle's files, and every available back end against the reference."""
    from mamba3_export import verify
    from mamba3_export.checks.measures import describe_cost
    from mamba3_runtime.bundle.folder import Bundle

    failed = []
    for verdict in verify(bundle):
        name = f"{verdict.backend} on {verdict.device}"
        print(f"{name:<20} {verdict.status:<8} {verdict.detail}")
        if verdict.status == "failed":
            failed.append(name)
    if quantization := Bundle(bundle).manifest.quantization:
        print(describe_cost(quantization))
    if failed:
        raise RuntimeError(
            f"{bundle} failed on {', '.join(failed)}: use a back end that passed, or export it again"
        )
