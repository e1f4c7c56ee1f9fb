import json
import tracemalloc
from collections import Counter
from itertools import islice, pairwise
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from mamba3_finetune import finetune
from mamba3_finetune.data import rows
from mamba3_finetune.data.batches import Batcher, permuted
from mamba3_finetune.data.corpus import Corpus
from mamba3_finetune.data.encoder import Encoder
from mamba3_model import Mamba3LM
from mamba3_runtime import load_tokenizer
from tests.finetune.helpers import BYTES, TEXT, read, small_model, write_rows

ROWS = [{"text": "naïve ☃\u2028\nline"}, {"prompt": "ab", "completion": "cd"}, {"input_ids": [1, 2, 3]}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture(scope="module")
def bpe(tmp_path_factory):
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300, special_tokens=["</s>", "<s>"], show_progress=False
    )
    inner.train_from_iterator([TEXT], trainer)
    inner.enable_padding(pad_id=0, pad_token="</s>", length=64)
    folder = tmp_path_factory.mktemp("tokenizer")
    inner.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"add_bos_token": true, "bos_token": "<s>"}')
    return Encoder(load_tokenizer(folder), 300)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "text",
    [
        LINES,
        LINES.replace("\n", "\r\n"),
        LINES.replace("\n", "\r"),
        "\n \n" + LINES.replace("\n", "\n\t\n").rstrip(),
        LINES.replace("\n", "\n\ufeff"),
        json.dumps(ROWS),
        json.dumps([{"id": 1, "text": None} | row for row in ROWS], indent=2),
        LINES.replace("\n", ",\n"),
        "[" + LINES.replace("\n", ",\n") + "]",
        json.dumps(ROWS[:1]) + json.dumps(ROWS[1:]),
        json.dumps([{"score": float("nan"), "id": 10**30} | row for row in ROWS]),
    ],
    ids=["clean", "crlf", "cr", "blank", "joined", "array", "indented", "commas", "last", "arrays", "nan"],
)
def test_files_as_people_save_them_give_the_clean_files_tokens(tmp_path, text, encoding):
    for name in ("rows.jsonl", "rows.txt"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        assert read(tmp_path / name) == [list(ROWS[0]["text"].encode()), [~97, ~98, 99, 100], [1, 2, 3]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_plain_text_is_one_document_whose_pieces_overlap_by_a_token(tmp_path, encoding):
    (tmp_path / "a").write_bytes("[1] é\r\n\r\nb".encode(encoding))
    assert [bytes(piece) for piece in read(tmp_path / "a", 4)] == [b"[1] \xc3", "é\n\nb".encode()]


@settings(max_examples=60)
@given(
    values=st.lists(st.dictionaries(st.text(max_size=3), st.text() | st.integers() | st.none(), max_size=3)),
    block=st.integers(1, 40),
    indent=st.sampled_from([None, 1]),
    array=st.booleans(),
)
def test_rows_and_their_lines_do_not_depend_on_where_blocks_end(values, block, indent, array):
    texts = [json.dumps(value, indent=indent) for value in values]
    text = "[" + ",\n".join(texts) + "]" if array else "\n".join(texts)
    lines = [1 + sum(t.count("\n") + 1 for t in texts[:i]) for i in range(len(texts))]
    blocks = (text[i : i + block] for i in range(0, len(text), block))
    assert list(rows.json_rows(Path("f"), blocks)) == list(zip(lines, values, strict=True))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b'{"text": "a', "not valid JSON"),
        (b'{"text": "ab"', "not valid JSON.* on line 4"),
        (b"{'text': 'ab'}", "not valid JSON"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "\\ud800 a"}', "not valid Unicode"),
        (b'"ab"', "must be a JSON object"),
        (b'[{"text": "ab"},', "never ends"),
        (b'{"a":' * 100_000, "too deep"),
        (b'{"question": []}', r"needs \"text\".*\['question'\]"),
        (b'{"text": 5}', '"text" must be a string'),
        (b'{"prompt": "a"}', '"completion" must be a string, and is missing'),
        (b'{"input_ids": [1, 256]}', "256, outside the range 0 to 255"),
        (b'{"input_ids": [1, true]}', "whole numbers"),
        (b'{"input_ids": [1, 2], "labels": [2, 3]}', "unshifted"),
        (b'{"input_ids": [1, 2], "labels": [1]}', "as long as"),
        (b'{"prompt": "123456789", "completion": "a"}', "removes every label; raise .* to 9"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, row, message):
    (path := tmp_path / "bad.jsonl").write_bytes(b'{"text": "ok"}\r\n\r\n' + row + b'\r\n{"text": "ok"}\r\n')
    with pytest.raises(ValueError, match=rf"bad\.jsonl, line 3: .*{message}"):
        read(path, 8)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b"", "no token to predict"),
        ("a.txt", b"x", "no token to predict"),
        ("a.json", b"[]", "no token to predict"),
        ("a.bin", b"text\n\0", "line 2: this is not UTF-8"),
        ("a.txt", "abc".encode("utf-16")[:-1], "broken utf-16"),
        ("a.xlsx", b"PK", "convert it"),
    ],
)
def test_a_file_with_nothing_to_train_on_is_an_error(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name)


def test_a_row_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MAX_ROW", 100_000)
    with pytest.raises(ValueError, match="line 1: a row is limited"):
        read(write_rows(tmp_path / "a.jsonl", [{"text": "a" * 300_000}]))


def test_cut_and_empty_rows_are_reported(tmp_path):
    masked = {"input_ids": [7, 1, 2, 3], "labels": [7, -100, -100, 3], "attention_mask": [0, 1, 1, 1]}
    path = write_rows(tmp_path / "a.jsonl", [masked, {"text": ""}, {"prompt": "ab", "completion": "cdef"}])
    with pytest.warns(UserWarning) as caught:
        assert read(path, 3) == [[~1, ~2, 3], [~97, ~98, 99, 100]]
    assert "line 2, left out" in str(caught[0].message) and "line 3, cut to 3" in str(caught[1].message)


def test_the_real_eos_keeps_its_label_where_padding_has_the_same_id(tmp_path, bpe):
    path = write_rows(
        tmp_path / "a.jsonl", [{"prompt": "the", "completion": " Work"}, {"text": TEXT[500:600]}]
    )
    with Corpus(bpe, 100) as corpus:
        corpus.add([path], 0)
        (batch,) = Batcher(corpus.training, 2, 100, pack=False).once()
    labels = batch.labels[0]
    assert bpe.tokenizer.eos_ids == (0,) and batch.input_ids[0, [0, -1]].tolist() == [1, 0]
    assert labels[labels >= 0].tolist() == [*bpe.tokenizer.encode(" Work", bos=False), 0]


def test_text_read_in_blocks_has_the_whole_texts_tokens(tmp_path, bpe, monkeypatch):
    monkeypatch.setattr(rows, "BLOCK", 200)
    (tmp_path / "a.txt").write_text(TEXT)
    assert read(tmp_path / "a.txt", 10**6, bpe) == [[*bpe.tokenizer.encode(TEXT), 0]]


@pytest.mark.parametrize("form", ["text", "array"])
def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch, form):
    monkeypatch.setattr(rows, "BLOCK", 2048)

    def peak(copies):
        text = TEXT * copies if form == "text" else json.dumps([{"text": TEXT[:500]}] * 20 * copies)
        (tmp_path / "a").write_text(text)
        tracemalloc.start()
        with Corpus(BYTES, 64) as corpus:
            corpus.add([tmp_path / "a"], 0.1)
            next(Batcher(corpus.training, 2, 64).endless(0))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(2) + 30_000 > peak(40)


@given(size=st.integers(1, 70), key=st.text("ab", max_size=3))
@settings(max_examples=40)
def test_the_shuffle_is_a_permutation(size, key):
    assert sorted(permuted(i, size, key) for i in range(size)) == list(range(size))


@settings(max_examples=60)
@given(
    sizes=st.lists(st.integers(2, 25), min_size=1, max_size=9),
    lanes=st.integers(1, 3),
    ranks=st.integers(1, 2),
    length=st.integers(1, 12),
    pack=st.booleans(),
    carry=st.booleans(),
    fixed=st.booleans(),
)
def test_every_label_comes_once_and_state_goes_to_its_own_document(
    tmp_path_factory, sizes, lanes, ranks, length, pack, carry, fixed
):
    documents = [list(range(1 + 26 * i, 1 + 26 * i + size)) for i, size in enumerate(sizes)]
    path = write_rows(tmp_path_factory.getbasetemp() / "ids.jsonl", [{"input_ids": ids} for ids in documents])
    seen = Counter()
    with Corpus(BYTES, 99 if carry else length) as corpus:
        corpus.add([path], 0)
        for rank in range(ranks):
            batcher, ends = Batcher(corpus.training, lanes, length, pack, carry, fixed, rank, ranks), []
            for batch in batcher.once():
                assert batch.labels.numel() == lanes * length or not fixed
                spans = None if batch.cu_seqlens is None else batch.cu_seqlens.diff().tolist()
                ids, labels = (
                    x.tolist() if not spans else [p.tolist() for p in x[0].split(spans)] for x in batch[:2]
                )
                for index, (inputs, targets) in enumerate(zip(ids, labels, strict=True)):
                    live = [target for target in targets if target >= 0]
                    assert live == [token + 1 for token in inputs[: len(live)]]
                    assert all(b == a + 1 for a, b in pairwise(live))
                    if carry and live:
                        source = int(batch.sources[index])
                        assert inputs[0] % 26 == 1 if source == lanes else ends[source] == inputs[0]
                    seen.update(live)
                ends = [labels[last][-1] for last in batch.lasts] if carry else []
            later, resumed = islice(batcher.endless(3), 4, 6), batcher.endless(3, skip=4)
            assert all(repr(a) == repr(b) for a, b in zip(later, resumed, strict=False))
    assert seen == Counter(token for ids in documents for token in ids[1:])


@pytest.mark.parametrize("pack", [False, True])
def test_padding_for_graphs_leaves_few_shapes_and_wastes_little(tmp_path, pack):
    path = write_rows(tmp_path / "a.jsonl", [{"text": TEXT[: 20 + 131 * i % 500]} for i in range(80)])
    with Corpus(BYTES, 1024) as corpus:
        corpus.add([path], 0)
        tight, padded = (list(Batcher(corpus.training, 2, 1024, pack, False, x).once()) for x in (0, 1))
    assert len({batch.labels.shape for batch in padded}) <= 8
    for a, b in zip(tight, padded, strict=True):
        assert 0 <= b.labels.numel() - a.labels.numel() < 2 * 1024 / 8
        assert a.labels[a.labels >= 0].tolist() == b.labels[b.labels >= 0].tolist()


def test_a_full_temporary_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda: open("/dev/full", "r+b"))  # noqa: SIM115
    with pytest.raises(OSError, match="TMPDIR"):
        read(write_rows(tmp_path / "a.jsonl", [{"text": TEXT}]))


def test_each_pass_is_shuffled_anew_and_spares_the_held_out_end(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"input_ids": [i, i]} for i in range(50)])
    with Corpus(BYTES, 1) as corpus:
        corpus.add([path], 0.2)
        first, second = (
            b.labels[:, 0].tolist() for b in islice(Batcher(corpus.training, 40, 1).endless(0), 2)
        )
        assert first != second != sorted(first) == sorted(second) == list(range(40))
        assert next(Batcher(corpus.held_out, 10, 1).once()).labels[:, 0].tolist() == list(range(40, 50))


def test_a_row_never_holds_two_passes(tmp_path):
    with Corpus(BYTES, 512) as corpus:
        corpus.add([write_rows(tmp_path / "a.jsonl", [{"text": "abc"}])], 0.05)
        assert next(Batcher(corpus.training, 2, 512).endless(0)).labels.tolist() == [[98, 99]] * 2


def test_a_finetuned_checkpoint_keeps_its_tokenizers_bos_and_eos(tmp_path, text, bpe):
    small_model(vocab_size=300).save_pretrained(tmp_path / "base")
    finetune(
        tmp_path / "base", text, tmp_path / "run", steps=1, length=8, held_out=0, tokenizer=bpe.tokenizer
    )
    saved = load_tokenizer(tmp_path / "run")
    assert (saved.encode(TEXT[:99]), saved.eos_ids) == (bpe.tokenizer.encode(TEXT[:99]), (0,))
    assert Mamba3LM.from_pretrained(tmp_path / "run").config.tokenizer is None
