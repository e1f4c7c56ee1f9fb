import math

import pytest
import torch

from mamba3_model import LayerState
from mamba3_model.inference.pooled import PooledLM
from tests.kernels import pool_for
from tests.model.helpers import assert_states_close, golden, row
from tests.support import error


@pytest.fixture(scope="module")
def model():
    return golden("mimo-norm")[0].requires_grad_(False)


IDS = torch.zeros(2, 4, dtype=torch.int64)


def test_pool_advances_only_the_slots_that_are_fed(model):
    torch.manual_seed(0)
    ids = torch.randint(250, (2, 9))
    want = model(ids)
    pool = PooledLM(model, pool_for(model, 4))
    state = [LayerState(**layer.parts) for layer in pool.pool.layers]
    state[0].ssm[0] = math.nan
    slots = torch.tensor([3, 1, 3], dtype=torch.int32)
    for rows in ([ids[0, :3], ids[1, :8]], [ids[0, 3:], ids[1, 8:]]):
        rows.append(ids[0, :0])
        lengths = torch.tensor([len(r) for r in rows], dtype=torch.int32)
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-7)
        logits = pool(padded, slots, lengths, (lengths.long() - 1).clamp(min=0)[:, None])
    assert error(logits[:2], want.logits[:, -1:]) < 1e-5
    assert_states_close(row(state[1], 3), row(want.state[1], 0), 1e-5)
    assert_states_close(row(state[1], 1), row(want.state[1], 1), 1e-5)
    assert not any(part[2].any() for layer in state for part in layer)


@pytest.mark.parametrize(("slots", "message"), [([1, 1], "same slot"), ([0, 2], "slots holds 2")])
def test_pool_refuses_bad_slots_and_stays_still(model, slots, message):
    pool = PooledLM(model, pool_for(model, 2))
    state = [layer.parts.values() for layer in pool.pool.layers]
    with pytest.raises(ValueError, match=message):
        pool(IDS, torch.tensor(slots), torch.tensor([4, 4]), IDS)
    assert not any(part.any() for layer in state for part in layer)
