from types import SimpleNamespace

import pytest

from tests.runtime.scheduling import conftest as scheduling
from tests.runtime.serving import NAME, in_process, in_thread

rig, stack = scheduling.rig, scheduling.stack


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A real `mamba3 serve` of the byte-level bundle."""
    with in_process(
        tmp_path_factory.mktemp("server"), "--max-streams=4", "--chat-template=chatml"
    ) as endpoint:
        yield endpoint


@pytest.fixture
def embedded(rig, stack):
    """Makes a server in this process, for tests that must hold up its back end."""
    from mamba3_runtime.server import Limits, connections, create_app

    def make(api_key=None, limits=None, tokenizer=None, chat_template=None, **options):
        scheduler, tap = rig(**options)
        limits = Limits(**limits or {})
        app = create_app(
            scheduler, NAME, api_key=api_key, limits=limits, tokenizer=tokenizer, chat_template=chat_template
        )
        config = connections.configure(app, scheduler.max_queue, limits.upload_seconds)
        config.timeout_graceful_shutdown = 5
        return SimpleNamespace(
            scheduler=scheduler, tap=tap, server=stack.enter_context(in_thread(app, config))
        )

    return make
