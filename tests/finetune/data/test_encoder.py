import tracemalloc

import pytest
import tokenizers

from mamba3_finetune.data import rows
from mamba3_finetune.data.encoder import Encoder
from mamba3_runtime import load_tokenizer
from tests.finetune.helpers import TEXT, read, write_rows

IDS = {"input_ids": [1, 2, 3, 4]}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("row", "tokens"),
    [
        ({"completion_mask": [0, 0, 1, 1]}, [~1, ~2, 3, 4]),
        ({"assistant_masks": [False, True, False, True]}, [~1, 2, ~3, 4]),
        ({"completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 1, 1, 0]}, [~1, ~2, 3, ~4]),
        ({"completion_mask": [0, 0, 1, 1], "labels": [1, 2, -100, 4]}, [~1, ~2, ~3, 4]),
        ({"completion_mask": [0, 0, 1, 1], "attention_mask": [0, 1, 1, 1]}, [~2, 3, 4]),
        ({"completion_mask": [0, 0, 0, 1], "prompt": "a", "completion": "b"}, [~1, ~2, ~3, 4]),
        ({"completion_mask": None, "id": 7, "source": "web"}, [1, 2, 3, 4]),
    ],
)
def test_masks_count_as_labels_do(tmp_path, row, tokens):
    assert read(write_rows(tmp_path / "a.jsonl", [IDS | row])) == [tokens]


@pytest.mark.parametrize("key", ["completion_mask", "assistant_masks"])
@pytest.mark.parametrize(
    ("mask", "message"), [([1], "as long as"), ([0, -100, 1, 1], "only 0 and 1"), ("0011", "whole numbers")]
)
def test_a_bad_mask_is_an_error(tmp_path, key, mask, message):
    with pytest.raises(ValueError, match=f'line 1: "{key}" .*{message}'):
        read(write_rows(tmp_path / "a.jsonl", [IDS | {key: mask}]))


@pytest.mark.parametrize(
    ("row", "key"),
    [
        ({"text": "ab"}, "answer"),
        ({"text": "ab"}, "Response"),
        ({"text": "ab"}, "Completion"),
        ({"text": "ab"}, "target_text"),
        ({"text": "ab"}, "labels"),
        ({"text": "ab"}, "completion_mask"),
        ({"prompt": "a", "completion": "b"}, "assistant_masks"),
        (IDS, "completion"),
        (IDS, "loss_mask"),
        (IDS | {"labels": [1, 2, 3, 4]}, "loss_mask"),
        (IDS, "seq_lengths"),
        (IDS, "loss_weights"),
        ({"text": "ab"}, "messages"),
        ({"text": "ab"}, "gptAnswer"),
    ],
)
def test_an_ignored_key_that_looks_like_the_answer_is_warned_of_once(tmp_path, row, key):
    with pytest.warns(UserWarning, match=f"2 row.*from line 2, .*'{key}'.* ignored") as caught:
        read(write_rows(tmp_path / "a.jsonl", [row, row | {key: "x"}, row | {key: "y"}]))
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (IDS | {"position_ids": [0, 1, 0, 1]}, "pack several"),
        (IDS | {"attention_mask": [1, 1, 2, 2]}, "pack several"),
        ({"prompt": "a", "completion": "b", "label": False}, '"label" is false'),
    ],
)
def test_a_row_that_means_something_else_to_other_trainers_is_warned_of(tmp_path, row, message):
    with pytest.warns(UserWarning, match=f"1 row.*from line 2, .*{message}"):
        read(write_rows(tmp_path / "a.jsonl", [IDS | {"position_ids": [0, 1, 2, 3]}, row]))


@pytest.fixture(scope="module")
def marks_the_start(tmp_path_factory):
    """As Llama 2's does, this tokenizer puts a space before every text."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    inner.normalizer = tokenizers.normalizers.Sequence(steps)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Split("▁", "merged_with_next")
    inner.train_from_iterator([TEXT], tokenizers.trainers.BpeTrainer(vocab_size=300, show_progress=False))
    inner.save(str(path := tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"))
    return load_tokenizer(path)


def test_a_long_text_is_tokenised_in_passages_to_the_same_tokens(tmp_path, marks_the_start, monkeypatch):
    monkeypatch.setattr(rows, "BLOCK", 200)
    want, encoder = marks_the_start.encode(TEXT), Encoder(marks_the_start, 300)
    path = write_rows(tmp_path / "a.jsonl", [{"text": TEXT}, {"prompt": TEXT, "completion": TEXT}])
    assert read(path, 10**6, encoder) == [want, [~token for token in want] + want]
    (tmp_path / "a.txt").write_text(TEXT)
    assert read(tmp_path / "a.txt", 10**6, encoder) == [want]


@pytest.mark.parametrize("key", ["text", "prompt", "completion"])
@pytest.mark.parametrize("word", ["word ", "字"])
def test_a_long_row_reaches_the_tokenizer_a_little_at_a_time(tmp_path, monkeypatch, key, word):
    """Hugging Face tokenizers take about 250 bytes for each character of a call."""
    monkeypatch.setattr(rows, "BLOCK", 1000)
    tokenizer, sizes = load_tokenizer("bytes"), []
    encode = tokenizer.encode
    tokenizer.encode = lambda text, **options: sizes.append(len(text)) or encode(text, **options)
    row = ({} if key == "text" else {"prompt": "a", "completion": "b"}) | {key: word * 30_000}
    path = write_rows(tmp_path / "a.jsonl", [row])
    tokens = sum(len(text.encode()) for text in row.values())
    assert len(read(path, 10**6, Encoder(tokenizer, 256))[0]) == tokens and max(sizes) < 2100
    tracemalloc.start()
    Encoder(tokenizer, 256).row(row)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 * tokens
