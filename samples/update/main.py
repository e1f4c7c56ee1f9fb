"""Serve a bundle, finetune from it while clients stream, and switch their open sequences over."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import re
import secrets
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import tritonclient.http as triton

from mamba3_export import export_checkpoint
from mamba3_finetune import finetune

BASE = Path(__file__).parent.parent / "tiny-lm" / "checkpoint"
NAME, CLIENTS, PIECE, HELD_OUT = "tiny-lm", 2, 64, 2048  # the last two are in bytes
KEY = secrets.token_urlsafe()
HEADERS = {"Authorization": f"Bearer {KEY}"}


@contextlib.contextmanager
def serving(bundle: Path) -> Iterator[str]:
    """`mamba3 serve` on a free port of this machine. Gives its address."""
    command = [
        sys.executable,
        "-m",
        "mamba3_cli",
        "serve",
        bundle,
        "--port=0",
        f"--name={NAME}",
        "--allow-reload",
    ]
    environment = os.environ | {"MAMBA3_API_KEY": KEY}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            for line in server.stderr:
                print(line, end="", file=sys.stderr)
                if found := re.search(r"at http://(\S+),", line):
                    break
            else:
                raise RuntimeError("the server did not start")
            yield found[1]
        finally:
            server.terminate()


class Reader:
    """A client with one sequence, which reads held-out text round and round, and scores each piece."""

    def __init__(self, address: str, id: int, text: bytes) -> None:
        self.address, self.id, self.losses = address, id, []
        self.pieces = np.frombuffer(text, np.uint8).astype(np.int64).reshape(-1, PIECE)

    def run(self, stop: threading.Event) -> None:
        """A failed request raises. So would a sequence that was lost or reset, as its offset is checked."""
        with triton.InferenceServerClient(self.address) as client:
            for count, ids in enumerate(itertools.cycle(self.pieces)):
                tensor = triton.InferInput("input_ids", [1, PIECE], "INT64").set_data_from_numpy(ids[None])
                options = {"sequence_id": self.id, "sequence_start": not count, "headers": HEADERS}
                reply = client.infer(NAME, [tensor], parameters={"sequence_offset": count * PIECE}, **options)
                logits = reply.as_numpy("logits")[0, :-1]
                self.losses.append(
                    np.mean(np.logaddexp.reduce(logits, 1) - logits[range(PIECE - 1), ids[1:]])
                )
                if stop.wait(0.05):
                    return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the text, the adapter and the bundle")
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args()
    args.folder.mkdir(parents=True)
    data, adapter, bundle = (args.folder / name for name in ("reference.txt", "adapter", "bundle"))
    # Each paragraph once: topics quote one another, and held-out text must not be trained on.
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].strip().split("\n\n"))
    text = "\n\n".join(paragraphs).encode("ascii", "ignore")
    data.write_bytes(text[: -CLIENTS * HELD_OUT])
    export_checkpoint(BASE, bundle)  # from here on, the bundle is all that is needed

    with serving(bundle) as address, ThreadPoolExecutor(CLIENTS) as pool:
        readers = [Reader(address, id, text[-id * HELD_OUT :][:HELD_OUT]) for id in range(1, CLIENTS + 1)]
        stop = threading.Event()
        running = [pool.submit(reader.run, stop) for reader in readers]

        def next_round() -> float:
            """The loss over the next whole round of the held-out text."""
            spans = [range(len(x.losses) + 1, len(x.losses) + 1 + len(x.pieces)) for x in readers]
            for reader, span, future in zip(readers, spans, running, strict=True):
                while len(reader.losses) < span.stop:
                    if future.done():
                        future.result()
                    stop.wait(0.05)
            return float(
                np.mean([x.losses[span.start : span.stop] for x, span in zip(readers, spans, strict=True)])
            )

        try:
            before = next_round()
            finetune(bundle, data, adapter, lora_rank=8, steps=args.steps, length=256, lr=3e-3, held_out=0)
            export_checkpoint(bundle, bundle, adapter=adapter)
            with triton.InferenceServerClient(address) as client:
                client.load_model(NAME, HEADERS, {"keep_state": "true"})
            after = next_round()
        finally:
            stop.set()
        for future in running:
            future.result()
    print(f"held-out loss in the open streams: {before:.3f} before, {after:.3f} after")
    print(f"{sum(len(reader.losses) for reader in readers)} requests in {CLIENTS} sequences, and none failed")


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError, RuntimeError, triton.InferenceServerException) as error:
        sys.exit(f"error: {error}")
