"""Compiles a JSON schema, and first tries that in a child process whose time, memory and stack are limited.

llguidance can't be interrupted, and a schema of modest size can keep it busy for minutes, or overflow its
stack, which ends the process. The child runs this file alone, which therefore imports nothing of ours.
"""

from __future__ import annotations

import json
import runpy
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

CPU_SECONDS, MEMORY_BYTES = 2, 96 << 20
_WAIT_SECONDS = 60
_STACK_BYTES = 1 << 20  # well under that of any thread that compiles the schema afterwards
_REFUSED = 3  # the child's exit status, with the reason on its stdout
_LIMITS: dict[str, Any] = {"max_lexer_states": 50_000, "max_grammar_size": 100_000, "verbose_errors": False}
_LAYOUT = {"whitespace_pattern": r"\x20|\n[\x20\t]{0,20}"}  # bounded, or a model could write spaces for ever


def new_matcher(library: Any, text: str, index: Any) -> Any:
    """An `LLMatcher` at the start of a reply, over the tokens of `index`. Raises ValueError."""
    grammar = library.LLMatcher.grammar_from_json_schema(text, overrides=_LAYOUT)
    matcher = library.LLMatcher(index, grammar, log_level=0, limits=library.LLParserLimits(**_LIMITS))
    matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(reason(matcher))
    if warnings := matcher.get_grammar_warnings():
        raise ValueError(warnings[0])
    return matcher


def reason(matcher: Any) -> str:
    """A matcher's error, in one line and without advice that is for llguidance's own users."""
    error = " ".join(matcher.get_error().replace("<non-verbose/>", "").split())
    if error.startswith("oneOf"):
        return "oneOf is supported only where its alternatives plainly exclude each other: use anyOf"
    if error.startswith("NoExtension"):
        return "no token of this tokenizer can come next"
    return error if len(error) <= 400 else f"{error[:200]} ... {error[-200:]}"


def try_in_child(library: Any, text: str) -> str:
    """The schema as `schema_rules.prepare` leaves it. Raises ValueError unless it is safe to compile."""
    command = [sys.executable, "-IS", __file__, str(Path(library.__file__).parent.parent)]
    try:
        child = subprocess.run(command, input=text.encode(), capture_output=True, timeout=_WAIT_SECONDS)
    except subprocess.TimeoutExpired:
        raise ValueError(f"it was not compiled within {_WAIT_SECONDS} seconds") from None
    if child.returncode == _REFUSED:
        raise ValueError(json.loads(child.stdout))
    if child.returncode == 1:
        raise RuntimeError(f"a schema's trial could not run: {child.stderr.decode(errors='replace')[-400:]}")
    if child.returncode:
        raise ValueError(
            f"it is too complex: compiling it takes over {CPU_SECONDS} seconds or {MEMORY_BYTES >> 20} MiB, "
            "or its references are nested too deeply"
        )
    return child.stdout.decode()


def _trial(text: str) -> str:
    import llguidance

    runpy.run_path(str(Path(__file__).with_name("schema_rules.py")))["prepare"](schema := json.loads(text))
    new_matcher(llguidance, text := json.dumps(schema), llguidance.LLTokenizer("byte"))
    return text


def _main() -> None:
    sys.path.append(sys.argv[1])
    if sys.platform != "win32":
        import resource

        limits = {
            resource.RLIMIT_CPU: CPU_SECONDS,
            resource.RLIMIT_DATA: MEMORY_BYTES,
            resource.RLIMIT_CORE: 0,
        }
        for kind, most in limits.items():
            resource.setrlimit(kind, (most, most))
    threading.stack_size(_STACK_BYTES)
    try:
        print(ThreadPoolExecutor().submit(_trial, sys.stdin.buffer.read().decode()).result())
    except ValueError as error:
        print(json.dumps(str(error)))
        sys.exit(_REFUSED)
    except (MemoryError, RecursionError):
        sys.exit(_REFUSED + 1)


if __name__ == "__main__":
    _main()
