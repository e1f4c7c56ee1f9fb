"""Writing a file leaves a program's own handling of signals as it was."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest

from mamba3_files import atomic_folder
from mamba3_files.signals import held_signals


def run(script, *arguments):
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1"])
def test_a_handler_that_was_installed_from_c_survives_a_write(tmp_path, name):
    """As in a C++ server that embeds Python. faulthandler's is such a handler."""
    script = f"""if True:
        import faulthandler, signal, sys
        from mamba3_files import atomic_folder
        faulthandler.register(signal.{name})
        with atomic_folder(sys.argv[1]):
            signal.raise_signal(signal.{name})
        signal.raise_signal(signal.{name})
    """
    result = run(script, tmp_path / "new")
    assert (result.returncode, result.stderr.count("most recent call first")) == (0, 2)
    assert (tmp_path / "new").is_dir()


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGUSR2", "SIGALRM"])
def test_a_job_schedulers_warning_leaves_no_litter(tmp_path, name):
    script = f"""if True:
        import signal, sys
        from mamba3_files import atomic_file
        with atomic_file(sys.argv[1]) as temporary:
            temporary.write_text("large")
            signal.raise_signal(signal.{name})
    """
    assert run(script, tmp_path / "new").returncode == -getattr(signal, name)
    assert not os.listdir(tmp_path)


def test_a_signal_is_not_lost_behind_one_whose_handler_raises():
    seen = []
    previous = signal.signal(signal.SIGTERM, lambda number, _: seen.append(number))
    interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), held_signals():
            signal.raise_signal(signal.SIGINT), signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, previous), signal.signal(signal.SIGINT, interrupt)
    assert seen == [signal.SIGTERM]


def test_an_event_loop_hears_of_a_held_signal_once(tmp_path, monkeypatch):
    """To many servers a second SIGTERM means: stop without saving."""
    seen, rename = [], os.rename
    monkeypatch.setattr(os, "rename", lambda *paths: (signal.raise_signal(signal.SIGTERM), rename(*paths)))

    async def main():
        (loop := asyncio.get_running_loop()).add_signal_handler(signal.SIGTERM, seen.append, "stop")
        loop.add_signal_handler(signal.SIGUSR1, (done := asyncio.Event()).set)
        with atomic_folder(tmp_path / "new"):
            pass
        signal.raise_signal(signal.SIGUSR1)
        await done.wait()

    asyncio.run(main())
    assert seen == ["stop"]
