"""`mamba3 finetune` and `mamba3 eval` as functions: a language model on data files."""

from __future__ import annotations

import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mamba3_files.tokenizer_files import TEMPLATE
from mamba3_finetune.data.batches import Batcher
from mamba3_finetune.data.columns import Columns
from mamba3_finetune.data.corpus import Corpus, Pieces
from mamba3_finetune.data.encoder import Encoder
from mamba3_finetune.device import DTYPES, autocast, choose_device, choose_precision, to_device
from mamba3_finetune.language.loading import load_for_training, load_frozen, load_merged
from mamba3_finetune.language.loss import NextTokenLoss
from mamba3_finetune.language.options import Options
from mamba3_finetune.lora import LoraLinear, add_lora, load_lora, save_adapter
from mamba3_finetune.optim.clipping import dt_region
from mamba3_finetune.optim.scaler import LossScaler
from mamba3_finetune.run import ranks, saving
from mamba3_finetune.run.graphs import can_capture
from mamba3_finetune.run.loop import BASE_WEIGHTS, Result, fit
from mamba3_finetune.run.monitor import lossy_stderr
from mamba3_finetune.run.trainer import Report, Trainer
from mamba3_model import Mamba3LM
from mamba3_model.checkpoint.adapters import merge_adapter
from mamba3_model.checkpoint.tokenizer_files import TokenizerFiles
from mamba3_model.layers.quantized import quantization_of
from mamba3_runtime.text.tokenizer import ByteTokenizer, Tokenizer, find_tokenizer

StrPath = str | os.PathLike[str]
Files = StrPath | Sequence[StrPath]
# Options that a resumed run may change, and those that `fit` compares itself once they are resolved.
_FREE = ("steps", "epochs", "warmup", "eval_every", "save_every", "checkpointing", "cuda_graph", "device")
_ADAPTER = "starting adapter with checksum"


class Evaluation(NamedTuple):
    loss: float  # in nats per predicted token
    tokens: int

    @property
    def perplexity(self) -> float:
        return math.inf if self.loss > 700 else math.exp(self.loss)


def finetune(
    checkpoint: StrPath,
    data: Files,
    output: StrPath,
    *,
    eval_data: Files = (),
    adapter: StrPath | None = None,
    tokenizer: StrPath | Tokenizer | None = None,
    chat_template: StrPath | None = None,
    a_activation: str | None = None,
    resume: bool = False,
    scaler: LossScaler | None = None,
    on_step: Callable[[Report], None] | None = None,
    progress: bool = True,
    text_column: str | None = None,
    prompt_column: str | None = None,
    completion_column: str | None = None,
    messages_column: str | None = None,
    **options: Any,
) -> Result:
    """Train a checkpoint, a bundle or a config file's random weights into a checkpoint or an adapter.

    With `adapter`, that adapter is trained further, and the result at `output` takes its place.
    `options` are those of `mamba3 finetune`, with underscores: `steps`, `lr`, `lora_rank` and so on.
    `fit` describes `resume`, `on_step`, the result and the errors of a run. A bad option, data file or
    checkpoint raises ValueError or OSError before anything is written.
    """
    if adapter is not None and (given := [k for k in options if k.startswith("lora_") and options[k]]):
        raise ValueError(f"an adapter that is trained further keeps its own settings: leave out {given[0]}")
    o, columns = Options(**options), Columns(text_column, prompt_column, completion_column, messages_column)
    device = choose_device(o.device)
    precision = choose_precision(o.precision, device)
    files, held_out_files = _files(data, "data"), _files(eval_data)
    resuming = saving.check_folder(folder := Path(output).expanduser(), resume)
    with lossy_stderr(), ranks.joined(device), _memory_advice(), _seeded(o.seed, device):
        frozen = adapter is not None or o.lora_rank
        model = load_for_training(checkpoint, DTYPES[precision] if frozen else None, a_activation, o.quantize)
        if adapter is not None:
            load_lora(model, adapter)
            o = replace(o, lora_rank=max(m.rank for m in model.modules() if isinstance(m, LoraLinear)))
        codec = _tokenizer(model, tokenizer)
        encoder = _encoder(model, codec, columns, chat_template)
        recipe = _recipe(model, codec, o, checkpoint, adapter, folder if resuming else None)
        if o.lora_rank and adapter is None:
            add_lora(model, o.lora_rank, alpha=o.lora_alpha, targets=o.lora_targets)

        def publish(staging: Path) -> None:
            if o.lora_rank:
                save_adapter(model, staging, base=os.fspath(checkpoint))
            else:
                model.save_pretrained(staging)

        with Corpus(encoder, o.context or o.length) as corpus:
            corpus.add(files, 0 if held_out_files else o.held_out)
            corpus.add(held_out_files, 1)
            # Padded alike with and without graphs, so that both give the same bits.
            batcher = replace(_batcher(corpus.training, o), fixed_shapes=can_capture(device))
            steps = o.steps or max(math.ceil(batcher.count(o.seed, o.epochs or 1) / o.accumulate), 1)
            if o.carry and len(corpus.training) < (lanes := o.batch_size * ranks.count()):
                warnings.warn(
                    f"with {len(corpus.training)} sequence(s) to train on, the {lanes} rows of a batch "
                    "repeat each other: lower --batch-size or --context",
                    stacklevel=2,
                )
            trainer = _trainer(model.to(device), o, steps, precision, scaler)
            if progress and ranks.rank() == 0:
                trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
                print(
                    f"Training {trained:,} weights in {precision} on {device}, for {steps} steps, on "
                    f"{len(corpus.training):,} sequences, with {len(corpus.held_out):,} more held out",
                    file=sys.stderr,
                )
            return fit(
                trainer,
                lambda consumed: batcher.endless(o.seed, consumed),
                output,
                accumulate=o.accumulate,
                held_out=(lambda: _measure(model, corpus.held_out, o).loss) if corpus.held_out else None,
                eval_every=o.eval_every,
                publish=publish,
                save_every=o.save_every,
                resume=resume,
                recipe=recipe | {f"{name} with checksum": x for name, x in corpus.checksums.items()},
                on_step=on_step,
                progress=progress,
            )


def evaluate(
    checkpoint: StrPath,
    data: Files,
    *,
    adapter: StrPath | None = None,
    tokenizer: StrPath | Tokenizer | None = None,
    chat_template: StrPath | None = None,
    a_activation: str | None = None,
    precision: str | None = None,
    quantize: str | None = None,
    batch_size: int = Options.batch_size,
    length: int = Options.length,
    context: int | None = None,
    device: str = "auto",
    text_column: str | None = None,
    prompt_column: str | None = None,
    completion_column: str | None = None,
    messages_column: str | None = None,
) -> Evaluation:
    """The mean next-token loss over files, cut into sequences as `finetune` cuts them, and the token count.

    The arguments are those of `mamba3 eval`. Raises ValueError or OSError for bad input, and RuntimeError if
    the loss is not finite.
    """
    o = Options(batch_size=batch_size, length=length, context=context, quantize=quantize)
    columns = Columns(text_column, prompt_column, completion_column, messages_column)
    place = choose_device(device)
    precision, files = choose_precision(precision, place), _files(data, "data")
    model = load_frozen(checkpoint, DTYPES[precision], a_activation, quantize)
    if adapter is not None:
        with torch.random.fork_rng(devices=[]):  # `load_lora` draws factors before it fills them
            (load_lora if quantization_of(model) else merge_adapter)(model, adapter)
    encoder = _encoder(model, _tokenizer(model, tokenizer), columns, chat_template)
    with ranks.joined(place), _memory_advice(), Corpus(encoder, o.context or o.length) as corpus:
        corpus.add(files, 1)
        with torch.no_grad(), autocast(place, precision):
            result = _measure(model.to(place), corpus.held_out, o)
    if not math.isfinite(result.loss):
        raise RuntimeError(f"the loss is not finite in {precision}; try precision f32")
    return result


def merge(
    checkpoint: StrPath,
    output: StrPath,
    *,
    adapter: StrPath | None = None,
    dtype: str | None = None,
    a_activation: str | None = None,
) -> Path:
    """Write a checkpoint or a bundle, with `adapter` merged into it, as a checkpoint in a new folder.

    `dtype` is "f32", "f16" or "bf16", by default the source's. A quantised bundle is dequantised, with a
    warning. Raises ValueError or OSError for bad input.
    """
    if dtype not in (None, *DTYPES):
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    folder = Path(output).expanduser()
    if any(not path.name.startswith(".") for path in folder.glob("*")):
        raise FileExistsError(f"{folder} is not empty; give a new folder for the checkpoint")
    load_merged(checkpoint, DTYPES[dtype] if dtype else None, a_activation, adapter).save_pretrained(folder)
    return folder


def _files(files: Files, required: str = "") -> list[StrPath]:
    paths = [files] if isinstance(files, str | os.PathLike) else list(files)
    if required and not paths:
        raise ValueError(f"{required} must name at least one file")
    for path in (Path(path).expanduser() for path in paths):
        if not path.exists():
            raise FileNotFoundError(f"{path} is not a file or a folder; give text, JSON, CSV or Parquet")
    return paths


def _tokenizer(model: Mamba3LM, given: StrPath | Tokenizer | None) -> Tokenizer | None:
    """Find the tokenizer, and make it the one that the model is saved with."""
    config, files = model.config, model.tokenizer_files.under(model.config)
    codec = find_tokenizer(given, vocab_size=config.vocab_size, recorded=config.tokenizer, files=files)
    if given is not None:
        model.config = replace(config, tokenizer=codec.name if isinstance(codec, ByteTokenizer) else None)
    if codec is not None:
        model.tokenizer_files = TokenizerFiles(dict(codec.files), model.config.tokenizer)
    return codec


def _encoder(model: Mamba3LM, codec: Tokenizer | None, columns: Columns, given: StrPath | None) -> Encoder:
    """A chat template that is given becomes the one that the model is saved with."""
    encoder = Encoder(codec, model.config.vocab_size, columns, given)
    if given is not None and encoder.template and encoder.tokenizer.files:
        model.tokenizer_files.contents[TEMPLATE] = encoder.template.sources["default"].encode()
    return encoder


def _recipe(
    model: Mamba3LM,
    codec: Tokenizer | None,
    o: Options,
    checkpoint: StrPath,
    adapter: StrPath | None,
    resumed: Path | None,
) -> dict[str, Any]:
    """What a resumed run must repeat, besides its data. `fit` adds the checksum of LoRA's frozen weights."""
    recipe = {key: value for key, value in asdict(o).items() if key not in _FREE}
    recipe |= {"lora_targets": o.lora_targets and sorted(o.lora_targets), "model": model.config.to_dict()}
    vocabulary = codec and [codec.bos_id, codec.eos_ids, *map(codec.spell, range(codec.size))]
    recipe["tokenizer with checksum"] = vocabulary and saving.checksum((), ascii(vocabulary))
    if adapter is not None:
        recipe[_ADAPTER] = saving.checksum(p for p in model.parameters() if p.requires_grad)
    if not o.lora_rank:
        random = Path(checkpoint).expanduser().is_file()
        recipe[BASE_WEIGHTS] = "random" if random else saving.checksum(model.parameters())
    for key, source in ((BASE_WEIGHTS, checkpoint), (_ADAPTER, adapter)):
        # The run's own output is no other starting point.
        if resumed and source and Path(source).expanduser().resolve() == resumed.resolve():
            recipe[key] = saving.read_run(resumed)["recipe"].get(key)
    return recipe


def _batcher(pieces: Pieces, o: Options) -> Batcher:
    return Batcher(pieces, o.batch_size, o.length, o.pack, o.carry, rank=ranks.rank(), ranks=ranks.count())


def _loss(model: Mamba3LM, o: Options) -> NextTokenLoss:
    default = bool(o.lora_rank) and model.lm_head.weight.device.type == "cuda"  # LoRA is for saving memory
    loss = NextTokenLoss(checkpointing=default if o.checkpointing is None else o.checkpointing)
    return loss._carry(model, o.batch_size) if o.carry else loss


def _trainer(model: Mamba3LM, o: Options, steps: int, precision: str, scaler: LossScaler | None) -> Trainer:
    return Trainer(
        model,
        _loss(model, o),
        o.schedule(steps),
        weigh=NextTokenLoss.weigh,
        precision=precision,
        weight_decay=o.weight_decay,
        max_norm=o.max_norm or None,
        regions={"dt": dt_region(model, o.dt_max_norm)} if o.dt_max_norm else None,
        scaler=scaler,
        cuda_graph=o.cuda_graph,
    )


def _measure(model: Mamba3LM, pieces: Pieces, o: Options) -> Evaluation:
    loss, device, total, tokens = _loss(model, o), model.lm_head.weight.device, 0.0, 0
    for batch in _batcher(pieces, o).once():
        count = int(loss.weigh(batch))
        total, tokens = total + count * loss(model, to_device(batch, device)).item(), tokens + count
    tokens = int(ranks.total(tokens, device))
    return Evaluation(ranks.total(total, device) / tokens, tokens)


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """The GPU's generator is seeded too: nothing draws from it, but it is saved with the run."""
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)):
            generator.manual_seed(seed)
        yield


@contextmanager
def _memory_advice() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise RuntimeError(
            "the GPU is out of memory: lower --batch-size or --length or, to train, use --checkpointing, "
            "--lora-rank or --quantize"
        ) from None
