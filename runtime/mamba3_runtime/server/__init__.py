"""HTTP over a scheduler: KServe v2 and OpenAI's completions and chat. Needs the `serve` extra."""

from mamba3_runtime.server.app import create_app
from mamba3_runtime.server.models import Folders
from mamba3_runtime.server.process import serve
from mamba3_runtime.server.protocol import Limits

__all__ = ["Folders", "Limits", "create_app", "serve"]
