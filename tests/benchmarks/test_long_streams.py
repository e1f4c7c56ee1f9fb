import torch
import torch.nn.functional as F

from benchmarks.long_streams import losses
from tests.finetune.helpers import TEXT, small_model
from tests.support import error


def test_carried_windows_are_one_stream_and_reset_ones_are_not():
    model, streams = small_model(), torch.tensor(list(TEXT[500:526].encode())).view(2, 13)
    whole = F.cross_entropy(model(streams[:, :-1]).logits.mT, streams[:, 1:], reduction="none")
    carried, reset = (losses(model, streams, 4, carry) for carry in (True, False))
    assert error(carried, whole.view(2, 3, 4).mean((0, 2))) < 1e-6
    assert reset[0] == carried[0] and (reset[1:] != carried[1:]).all()
