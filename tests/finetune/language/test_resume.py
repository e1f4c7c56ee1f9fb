"""What `--resume` must refuse: a damaged state, and any change in what is trained on or held out."""

import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mamba3_finetune import finetune
from mamba3_finetune.run import saving
from tests.finetune.helpers import letters, saved_files, small_model, write_rows

ROWS = [{"input_ids": [i, i + 1, i + 2]} for i in range(8)]


def train(folder, output, base="base", train=(ROWS[:4], ROWS[4:]), held_out=(), **options):
    def files(kind, groups):
        return [write_rows(folder / f"{kind}{i}.jsonl", rows) for i, rows in enumerate(groups)]

    options |= {"steps": 2, "length": 8, "held_out": 0.25, "device": "cpu"}
    return finetune(folder / base, files("a", train), output, eval_data=files("b", held_out), **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resume")
    (model := small_model(tokenizer=None)).save_pretrained(letters(folder / "base", "abc"))
    model.save_pretrained(letters(folder / "other tokenizer", "acb"))
    model.backbone.norm_f.weight.data[3] += 1e-3
    model.save_pretrained(letters(folder / "other weights", "abc"))
    train(folder, folder / "run")
    return folder


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train": [ROWS]}, "held-out"),
        ({"train": [ROWS[:5], ROWS[5:]]}, "held-out"),
        ({"train": [ROWS[:4]], "held_out": [ROWS[4:]]}, "held-out"),
        ({"train": [ROWS[:4], [row | {"completion_mask": [0, 0, 1]} for row in ROWS[4:]]]}, "data"),
        ({"base": "other weights"}, "base weights"),
        ({"base": "other tokenizer"}, "tokenizer"),
    ],
)
def test_a_change_is_refused_by_name(folder, change, message):
    before = saved_files(folder / "run")
    with pytest.raises(ValueError, match=f"had {message}"):
        train(folder, folder / "run", resume=True, **change)
    assert saved_files(folder / "run") == before


def test_a_run_may_be_resumed_from_its_own_output(folder, tmp_path):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    train(folder, run, base=run, resume=True)
    assert saved_files(run) == saved_files(folder / "run")


def test_a_zeroed_block_does_not_reach_the_model(folder, tmp_path):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    with open(run / saving.STATE, "r+b") as file:
        file.seek(-20_000, 2)
        file.write(bytes(4096))
    before = saved_files(run)
    with pytest.raises(ValueError, match="is damaged"):
        train(folder, run, resume=True)
    assert saved_files(run) == before


@settings(max_examples=100)
@given(place=st.integers(0, 1500) | st.integers(0, 10**6), bit=st.integers(0, 7))
def test_any_flipped_bit_is_noticed(folder, place, bit):
    data = bytearray((folder / "run" / saving.STATE).read_bytes())
    data[place % len(data)] ^= 1 << bit
    (folder / saving.STATE).write_bytes(data)
    with pytest.raises(ValueError, match=r"is damaged|upgrade"):
        saving.read_run(folder)


def test_a_state_cannot_pass_for_one_without_a_checksum(folder):
    data = (folder / "run" / saving.STATE).read_bytes()
    (folder / saving.STATE).write_bytes(
        data.replace(b'{\\"format_version\\": 2', b'{\\"format_version\\": 1')
    )
    with pytest.raises(ValueError, match="is damaged"):
        saving.read_run(folder)
