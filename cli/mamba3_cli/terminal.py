"""Reading from a terminal, and writing a model's text to one."""

import contextlib
import io
import re
import sys
from collections.abc import Iterator

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """The text with U+FFFD for each control character that a terminal would obey, bar tabs and newlines."""
    return _CONTROLS.sub("\ufffd", text)


def read_messages() -> Iterator[str]:
    """Each line of stdin that is not blank. A backslash at the end of a line joins the next to it.

    At a terminal, Ctrl-C drops what has been typed.
    """
    typed, lines = sys.stdin.isatty(), list[str]()
    if typed:
        with contextlib.suppress(ImportError):  # Windows has none, and its console edits lines itself
            import readline

            readline.parse_and_bind("set enable-bracketed-paste on")  # so that pasted lines are one message
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    while True:
        try:
            lines.append(_ask("... " if lines else ">>> ") if typed else input())
        except KeyboardInterrupt:
            if not typed:
                raise
            print("\nCtrl-D ends the chat.", file=sys.stderr)
            lines = []
            continue
        except UnicodeDecodeError as error:
            raise ValueError(f"the input must be UTF-8: {error}") from None
        except EOFError:
            break
        if lines[-1].endswith("\\"):
            lines[-1] = lines[-1][:-1]
            continue
        message, lines = "\n".join(lines), []
        if message.strip():
            yield message
    if typed:
        print(file=sys.stderr)
    elif (message := "\n".join(lines)).strip():
        yield message


def _ask(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)  # `input` would put it among the answers
    return input()
