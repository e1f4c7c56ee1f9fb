"""Small models, data and runs for the tests of finetuning."""

import hashlib
import json

import tokenizers
import torch

from mamba3_finetune import Batch, NextTokenLoss, Schedule, Trainer
from mamba3_finetune.data.corpus import Corpus
from mamba3_finetune.data.encoder import Encoder
from mamba3_model import Mamba3Config, Mamba3LM
from mamba3_runtime import load_tokenizer
from tests.support import ROOT

CONFIG = {
    "d_model": 16,
    "n_layer": 2,
    "d_intermediate": 32,
    "vocab_size": 256,
    "ssm_cfg": {"layer": "Mamba3", "d_state": 8, "headdim": 8},
    "a_activation": "heavy_tail",
    "tokenizer": "bytes",
}
TEXT = (ROOT / "LICENSE").read_text()
BYTES = Encoder(load_tokenizer("bytes"), 256)


def small_model(**changes):
    """Every parameter is random: constant ones hide swapped axes."""
    torch.manual_seed(0)
    model = Mamba3LM(Mamba3Config.from_dict(CONFIG | changes))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def text_batch(number, rows=2, time=24):
    data = torch.tensor(list(TEXT.encode())).unfold(0, time + 1, 7)
    windows = data[torch.randint(len(data), (rows,), generator=torch.Generator().manual_seed(number))]
    return Batch(windows[:, :-1].contiguous(), windows[:, 1:].contiguous())


def lm_trainer(model, steps=10, lr=1e-2, checkpointing=False, **options):
    loss = NextTokenLoss(checkpointing=checkpointing)
    return Trainer(model, loss, Schedule(steps, lr), weigh=loss.weigh, **options)


def gradients(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]).cpu()


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()]).cpu()


def digest(model):
    return hashlib.sha256(weights(model).numpy().tobytes()).hexdigest()


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path, context=1000, encoder=BYTES):
    with Corpus(encoder, context) as corpus:
        corpus.add([path], 0)
        return [corpus.training.tokens(corpus.training[i]).tolist() for i in range(len(corpus.training))]


def letters(folder, alphabet):
    folder.mkdir(exist_ok=True)
    vocabulary = {letter: index for index, letter in enumerate(alphabet)}
    tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [])).save(str(folder / "tokenizer.json"))
    return folder


def saved_files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
