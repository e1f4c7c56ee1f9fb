import json

import huggingface_hub
import pytest
import tokenizers
from huggingface_hub.errors import EntryNotFoundError
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from mamba3_runtime import load_tokenizer
from mamba3_runtime.text.generation import Completion
from mamba3_runtime.text.tokenizer import OFFICIAL, find_tokenizer

BYTES = load_tokenizer("bytes")
texts = st.text("ab é€日本🙂\n", max_size=12)


def byte_level():
    inner = tokenizers.Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=270, initial_alphabet=alphabet, special_tokens=["<|endoftext|>"], show_progress=False
    )
    inner.train_from_iterator(["a日", "a€", "🙂🙃", "本 ab é"] * 3, trainer)
    return inner


def sentencepiece():
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "é"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    inner = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    inner.add_special_tokens(pieces[:3])
    inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    inner.decoder = decoders.Sequence(steps)
    return inner


def saved(inner, folder):
    inner.save(str(folder / "tokenizer.json"))
    return load_tokenizer(folder)


@pytest.fixture(scope="module", params=[None, byte_level, sentencepiece])
def tokenizer(request, tmp_path_factory):
    return saved(request.param(), tmp_path_factory.mktemp("tokenizer")) if request.param else BYTES


def complete(tokenizer, prompt, ids, stop=(), max_tokens=None):
    completion, pieces = Completion(tokenizer, prompt, max_tokens or len(ids), stop), []
    while not completion.finish_reason:
        pieces.append(completion.push(ids[completion.tokens]))
    return pieces, completion.finish_reason


@given(prompt=texts, text=texts)
def test_pieces_are_whole_characters_and_add_up(tokenizer, prompt, text):
    ids = tokenizer.encode(prompt + text)
    cut = max(n for n in range(len(ids) + 1) if prompt.startswith(tokenizer.decode(ids[:n])))
    pieces, _ = complete(tokenizer, ids[:cut], ids[cut:])
    assert tokenizer.decode(ids[:cut]) + "".join(pieces) == prompt + text


@pytest.mark.parametrize("text", ["a日a€🙂🙃本", "éé日本 b", "a\ufffdb"])
def test_a_prompt_may_end_inside_a_character(tokenizer, text):
    ids = tokenizer.encode(text)
    for cut in range(1, len(ids)):
        heads = (tokenizer.decode(ids[:n]) for n in range(cut + 1))
        whole = max(
            (head for x in heads for head in (x, x.rstrip("\ufffd")) if text.startswith(head)), key=len
        )
        rest = "".join(complete(tokenizer, ids[:cut], ids[cut:])[0])
        assert rest in (text[len(whole) :], text[len(whole.rstrip("\ufffd")) :]), cut
    ids = tokenizer.encode("a\ufffd")  # a real U+FFFD is not said again
    assert "".join(complete(tokenizer, ids, tokenizer.encode("b", bos=False))[0]).strip() == "b"


def test_text_comes_as_soon_as_it_is_whole(tokenizer):
    pieces, _ = complete(tokenizer, [], tokenizer.encode("b🙂\nb", bos=False))
    assert [piece for piece in pieces if piece] == ["b", "🙂", "\n", "b"]


@given(st.lists(st.integers(3, 280), max_size=20))
def test_text_after_invalid_tokens_is_kept(tokenizer, garbage):
    pieces, _ = complete(tokenizer, [], garbage + tokenizer.encode("ab", bos=False))
    assert "".join(pieces).endswith("ab")


@given(st.text("abé", max_size=12), st.lists(st.text("abé", min_size=1, max_size=4), max_size=3))
def test_output_ends_before_the_first_stop_text(tokenizer, text, stops):
    pieces, reason = complete(tokenizer, [], tokenizer.encode(text, bos=False), stops)
    for end in range(len(text) + 1):
        if found := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            assert ("".join(pieces), reason) == (text[: end - max(found)], "stop")
            return
    assert ("".join(pieces), reason) == (text, "length")


def test_eos_ends_the_text_and_releases_what_was_held(tmp_path):
    tokenizer = saved(sentencepiece(), tmp_path)
    ids = [*tokenizer.encode("ab"), 2, *tokenizer.encode("never")]
    pieces, reason = complete(tokenizer, [], ids, stop="bb")
    assert ("".join(pieces), reason) == ("ab", "stop")


def test_an_unfinished_character_is_marked():
    assert complete(BYTES, [], BYTES.encode("a€"), max_tokens=3) == (["a", "", "\ufffd"], "length")


def test_bos_and_eos_follow_the_files(tmp_path):
    tokenizer = saved(sentencepiece(), tmp_path)
    assert (tokenizer.encode(""), tokenizer.encode("", bos=False), tokenizer.eos_ids) == ([1], [], (2,))
    settings = {"add_bos_token": False, "eos_token": {"content": "<unk>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = load_tokenizer(tmp_path / "tokenizer.json")
    assert (tokenizer.bos_id, tokenizer.eos_ids) == (None, (0,))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_saved_truncation_padding_and_encoding_change_no_prompt(tmp_path, encoding):
    inner = byte_level()
    want = inner.encode("x" * 9).ids
    inner.enable_truncation(4)
    inner.enable_padding(length=30)
    (tmp_path / "tokenizer.json").write_text(inner.to_str(), encoding=encoding)
    assert load_tokenizer(tmp_path).encode("x" * 9) == want


def test_the_official_vocabulary_gets_llamas_tokenizer_or_its_ungated_copy(tmp_path, monkeypatch):
    inner = tokenizers.Tokenizer(models.WordLevel({str(index): index for index in range(128000)}, "0"))
    inner.add_special_tokens(["<|begin_of_text|>", "<|end_of_text|>"])
    inner.save(str(tmp_path / "tokenizer.json"))

    def download(name, file):
        if name == OFFICIAL[0]:
            raise OSError("gated")
        if not (tmp_path / file).exists():
            raise EntryNotFoundError(file)
        return tmp_path / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    tokenizer = find_tokenizer(None, vocab_size=128256)
    assert (tokenizer.name, tokenizer.encode("7"), tokenizer.eos_ids) == (OFFICIAL[1], [128000, 7], (128001,))
    (tmp_path / "tokenizer.json").unlink()
    with pytest.warns(UserWarning, match="without a tokenizer"):
        assert find_tokenizer(None, vocab_size=128256) is None


def test_a_checkpoints_tokenizer_is_found_in_order(tmp_path):
    assert find_tokenizer(None, vocab_size=300, folder=tmp_path) is None
    assert find_tokenizer(None, vocab_size=300, recorded="bytes").name == "bytes"
    saved(byte_level(), tmp_path)
    assert find_tokenizer(None, vocab_size=300, recorded="a/b", folder=tmp_path).name == "tokenizer.json"
    assert find_tokenizer("bytes", vocab_size=300, recorded="a/b", folder=tmp_path).name == "bytes"
    with pytest.raises(ValueError, match=r"256 ids.*only 250"):
        find_tokenizer("bytes", vocab_size=250)


def test_bad_sources_are_named(tmp_path):
    for source in (tmp_path, tmp_path / "absent", "absent.json", ""):
        with pytest.raises(FileNotFoundError, match=f"{source}.*or `bytes`"):
            load_tokenizer(source)
    (tmp_path / "tokenizer.json").write_text(byte_level().to_str()[:-9])
    with pytest.raises(ValueError, match=r"tokenizer\.json is not a readable"):
        load_tokenizer(tmp_path)
    with pytest.raises(ValueError, match="character 1"):
        BYTES.encode("a\udcff")
