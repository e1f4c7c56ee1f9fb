"""Tables, compressed files, folders and named columns give the tokens of the same rows in JSON Lines."""

import csv
import gzip
import io
import json
import os
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mamba3_finetune.data import rows
from mamba3_finetune.data.columns import Columns
from mamba3_finetune.data.corpus import Corpus
from mamba3_finetune.data.encoder import Encoder
from tests.finetune.helpers import BYTES, TEXT, read, write_rows

PAIRS = [('Say "hi"; now', " hi,\nthere"), ("2+2\t=", "4"), ("é", "007")]
TOKENS = [[~byte for byte in prompt.encode()] + list(answer.encode()) for prompt, answer in PAIRS]


def table(cells=PAIRS, header=("prompt", "completion"), **options):
    csv.writer(out := io.StringIO(), **options).writerows([header, *cells])
    return out.getvalue()


def parquet(records, **options):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), out := io.BytesIO(), **options)
    return out.getvalue()


def named(**names):
    return Encoder(BYTES.tokenizer, 256, Columns(**names))


def records(keys=("prompt", "completion")):
    return [dict(zip(keys, pair, strict=True)) for pair in PAIRS]


SPREADSHEET = "sep=;\r\nQuestions, 2025;\r\n;\r\n" + table(
    [("", ""), *PAIRS, ("", "")], (" Prompt", "COMPLETION "), delimiter=";"
)
FILES = {
    "clean.csv": table().encode(),
    "spreadsheet.CSV": SPREADSHEET.encode("utf-8-sig"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL, lineterminator="\r").encode(),
    "indexed.csv": table([(1, *pair, "") for pair in PAIRS], ("", "prompt", "completion", "")).encode(),
    "joined.csv": table(PAIRS[:1]).encode("utf-8-sig") + table(PAIRS[1:]).encode("utf-8-sig"),
    "tabs.tsv": table(delimiter="\t").encode(),
    "unicode text.txt": table(delimiter="\t").encode("utf-16"),
    "titled unicode text.txt": ("Questions\t\r\n\t\r\n" + table(delimiter="\t")).encode("utf-16"),
    "a.csv.gz": gzip.compress(table().encode("utf-16")),
    "a.json.gz": gzip.compress(json.dumps(records(("Prompt", "Completion"))).encode()),
    "a.parquet": parquet([row | {"image": b"\0"} for row in records()] + [{}], row_group_size=2),
    "no suffix": parquet(records()),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_tokens(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert read(tmp_path / name) == TOKENS


@settings(max_examples=80)
@given(
    cells=st.lists(
        st.lists(st.text('a,;\t|" \né', min_size=1).map("b{}".format), min_size=2, max_size=2), min_size=1
    ),
    separator=st.sampled_from(",;\t|"),
    columns=st.integers(1, 2),
    block=st.integers(4, 50),
)
def test_any_cells_survive_any_separator(tmp_path_factory, cells, separator, columns, block):
    header = ["Text"] if columns == 1 else ["Prompt", "Completion"]
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(table([row[:columns] for row in cells], header, delimiter=separator).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "BLOCK", block)
        found = read(path)
    assert [bytes(max(x, ~x) for x in row).decode() for row in found] == ["".join(x[:columns]) for x in cells]


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.jsonl"])
def test_columns_are_named_in_any_format(tmp_path, name):
    data = [row | {"text": "not this"} for row in records(("Question", "Answer"))]
    contents = {"a.csv": table([row.values() for row in data], data[0]).encode(), "a.parquet": parquet(data)}
    (path := tmp_path / name).write_bytes(contents.get(name, json.dumps(data).encode()))
    assert read(path, encoder=named(prompt="question", completion="Answer")) == TOKENS
    assert read(path, encoder=named(text="Question"))[2] == list("é".encode())
    with pytest.raises(ValueError, match=r"needs 'qestion'; it has \['Question', 'Answer'"):
        read(path, encoder=named(text="qestion"))


def test_a_cell_holds_a_list_as_json(tmp_path):
    (path := tmp_path / "a.csv").write_text('input_ids,labels\n"[1, 2, 3]","[-100, -100, 3]"\n')
    assert read(path) == [[~1, ~2, 3]]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", b"Title\nq;a\n1;2\n", r"header needs .*has \['q', 'a'\].*--prompt-column"),
        ("a.csv", b"id,type,body\n1,text,ab\n2,html,cd\n", r"header needs .*has \['id', 'type', 'body'\]"),
        ("a.csv", b'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: this row has 3 cells"),
        ("a.csv", b'text\nab\n"cd\nef\n', "line 3: a cell's quotes are broken"),
        ("a.csv", b"prompt,completion\n\nab,\n", 'line 3: "completion" must be a string, and is missing'),
        ("a.csv", b"text,Text\nab,cd\n", "two columns are named 'text'"),
        ("a.csv", b"text\ncaf\xe9\n", "line 2: this is not UTF-8"),
        ("a.csv", b"messages\n[{'role': 'user'}]\n", "line 2: .* must hold JSON"),
        ("a.parquet", parquet(records())[:-20], "not a whole Parquet file"),
        ("a.parquet", parquet([{"text": 5}]), 'row 1: "text" must be a string'),
        ("a.txt.gz", gzip.compress(TEXT.encode(), mtime=0)[:-20], "damaged or cut short"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name)


def test_a_folder_is_its_data_files_in_order_and_holds_out_its_end(tmp_path):
    files = {"b/1.txt": b"cd", "a.txt": b"ab", "b/2.txt.gz": gzip.compress(b"ef"), "c.csv": b"text\ngh"}
    others = ["README.md", ".git/x.txt", "run/config.json", "run/model.safetensors", "photo.png"]
    for name, data in (files | dict.fromkeys(others, b"no") | {"empty.txt": b""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    with Corpus(BYTES, 8) as corpus, pytest.warns(UserWarning, match=r"1 file.*photo.png"):
        corpus.add([tmp_path], 0.25)
        found = [
            [bytes(x.tokens(x[i]).tolist()) for i in range(len(x))]
            for x in (corpus.training, corpus.held_out)
        ]
    assert found == [[b"ab", b"cd", b"ef"], [b"gh"]]


def test_a_folder_of_several_splits_is_not_trained_on_whole(tmp_path):
    for split in ("train", "test"):
        (tmp_path / f"{split}-00000-of-00001.parquet").write_bytes(parquet(records()))
    with pytest.raises(ValueError, match="several splits"):
        read(tmp_path)


@pytest.mark.parametrize(
    "line",
    [
        "BASE --data A B C",
        "--data A B --length 8 BASE --data C",
        "--data=A B C BASE",
        "--data A BASE --data B --data C",
    ],
)
def test_several_files_follow_one_option(mamba3, base, tmp_path, line):
    paths = {
        x: write_rows(tmp_path / x, [{"text": "a" * size}]) for x, size in (("A", 2), ("B", 3), ("C", 5))
    }
    words = [(paths | {"BASE": base, "--data=A": f"--data={paths['A']}"}).get(x, x) for x in line.split()]
    code, out, _ = mamba3("eval", *words, "--device", "cpu")
    assert code == 0 and json.loads(out)["tokens"] == 7


@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet"])
def test_memory_does_not_grow_with_a_table(tmp_path, name):
    def peak(count):
        cells = [[os.urandom(4000).hex()] for _ in range(count)]
        data = gzip.compress(table(cells, ["text"]).encode(), 1)
        if name == "a.parquet":  # in one row group, as most writers leave it
            data = parquet([{"text": x} for (x,) in cells], write_batch_size=16)
        (tmp_path / name).write_bytes(data)
        encoder, sizes = Encoder(BYTES.tokenizer, 256), []
        encoder.row = lambda row: sizes.append(pyarrow.total_allocated_bytes()) or BYTES.row({"text": "ab"})
        tracemalloc.start()
        with Corpus(encoder, 64) as corpus:
            corpus.add([tmp_path / name], 0)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size + max(sizes)

    assert peak(500) + 2e6 > peak(2000)  # which is 12 MB more


def test_a_table_holds_a_conversational_prompt_as_json(tmp_path):
    prompt, completion = [{"role": "user", "content": "a"}], [{"content": "b", "role": "assistant"}]
    chat, path = Encoder(BYTES.tokenizer, 256, template="chatml"), tmp_path / "a.csv"
    path.write_text(table([(json.dumps(prompt), json.dumps(completion)), (json.dumps(prompt), "b")]))
    assert read(path, encoder=chat) == [chat.row({"messages": prompt + completion})[0].tolist()] * 2
    path.write_text(table([(prompt, completion)]))  # as pandas writes lists
    with pytest.raises(ValueError, match='line 2: the cell for "prompt" must hold JSON'):
        read(path, encoder=chat)
    path.write_text(table([("a", json.dumps(completion))]))  # an answer may itself be JSON
    assert read(path) == [[~ord("a"), *json.dumps(completion).encode()]]


def test_named_columns_warn_of_a_file_that_is_read_as_plain_text(tmp_path):
    (tmp_path / "faq.txt").write_text(table(header=("Q", "A")))
    with pytest.warns(UserWarning, match="faq.txt is read as plain text"):
        read(tmp_path / "faq.txt", encoder=named(prompt="Q", completion="A"))


@pytest.mark.parametrize("key", ["system", "system_prompt", "Input", "context"])
def test_a_part_of_the_prompt_is_not_left_out_silently(key):
    row = {"prompt": "a", "completion": "b"}
    for encoder in (BYTES, named(prompt="prompt")):
        (note,) = encoder.row(row | {key: "c"})[1]
        assert f"{key.lower()!r}, which is no part of the prompt" in note
        assert not encoder.row(row | {key: ""})[1]
    assert not named(prompt=key).row({key: "a", "completion": "b"})[1]


def test_a_row_with_an_instruction_and_no_output_is_told_of_the_column_options():
    with pytest.raises(ValueError, match=r"'response'.*--completion-column"):
        BYTES.row({"instruction": "a", "response": "b"})


@pytest.mark.filterwarnings("error")
def test_a_file_that_links_reach_again_is_read_once(tmp_path):
    (tmp_path / "monday").mkdir()
    (tmp_path / "monday/a.csv").write_text(table(), encoding="utf-8")
    for link, target in (("latest", "monday"), ("monday/up", ".."), ("b.csv", "monday/a.csv")):
        (tmp_path / link).symlink_to(target)
    assert read(tmp_path) == TOKENS
