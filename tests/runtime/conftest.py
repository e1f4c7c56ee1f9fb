import pytest

from tests import standin
from tests.runtime.targets import TARGETS, Judge


@pytest.fixture(params=TARGETS)
def target(request):
    return request.param


@pytest.fixture(autouse=True)
def cuda(request, monkeypatch):
    """Puts in place the stand-ins that the test's target needs. Gives the driver's, if there is one."""
    target = request.getfixturevalue("target") if "target" in request.fixturenames else None
    if target and target.place in ("twin", "gpu"):
        return standin.install(monkeypatch, target.place, target.library)
    return None


@pytest.fixture
def runtime(target, cuda):
    with target.load() as loaded:
        yield loaded


@pytest.fixture
def judge(target):
    judge = Judge(target.dtype, target.quantize)
    yield judge
    judge.conclude()
