import json

import huggingface_hub
import pytest
import tokenizers
from huggingface_hub.errors import LocalEntryNotFoundError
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


def chat():
    inner = byte_level()
    inner.add_special_tokens(["<|eot_id|>", "<|im_start|>"])
    return inner


def llama():
    inner = tokenizers.Tokenizer(models.WordLevel({str(index): index for index in range(128000)}, "0"))
    inner.add_special_tokens(["<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>"])
    return inner


def saved(inner, folder, **settings):
    inner.save(str(folder / "tokenizer.json"))
    for name, content in settings.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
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


@pytest.mark.parametrize(
    ("stop", "want", "reason"),
    [
        ("<|eot_id|>", "a\nb", "stop"),
        ("\n<|im_start|>b", "a", "stop"),
        ("b<|eot_id|><|im_start|>", "a\n", "stop"),
        (["<|eot_id|>!", "<|im_start|>!"], "a\nbé", "length"),  # held back, then dropped
        (["|", "eot"], "a\nbé", "length"),  # part of a special token is not in the text
        ("\nb", "a", "stop"),  # and a special token does not hide a stop string
    ],
)
def test_a_stop_string_may_hold_special_tokens(tmp_path, stop, want, reason):
    tokenizer = saved(chat(), tmp_path)
    pieces, ended = complete(tokenizer, [], tokenizer.encode("a\n<|im_start|>b<|eot_id|><|im_start|>é"), stop)
    assert ("".join(pieces), ended) == (want, reason)


def test_a_stop_string_may_end_in_eos(tmp_path):
    tokenizer = saved(chat(), tmp_path)
    pieces, reason = complete(tokenizer, [], tokenizer.encode("a\n<|endoftext|>"), "\n<|endoftext|>")
    assert ("".join(pieces), reason) == ("a", "stop")


@given(
    st.lists(texts | st.sampled_from(["\ufffd", "<s>", "</s>", "<|endoftext|>"]), max_size=5), st.booleans()
)
def test_decoding_token_by_token_equals_decoding_at_once(tokenizer, parts, special):
    ids, decoder = tokenizer.encode("".join(parts)), tokenizer.decoder(special=special)
    assert "".join(map(decoder.push, ids)) + decoder.flush() == tokenizer.decode(ids, special=special)


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_special_tokens_are_decoded_on_request(tmp_path, make):
    tokenizer = saved(make(), tmp_path)
    ids, eos = [*tokenizer.encode("a", bos=False), *tokenizer.eos_ids], tokenizer.spell(tokenizer.eos_ids[0])
    assert (tokenizer.decode(ids), tokenizer.decode(ids, special=True)) == ("a", "a" + eos)


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
@pytest.mark.parametrize("run", ["replacement characters", "invalid bytes", "special tokens"])
def test_decoding_is_linear(tmp_path, monkeypatch, make, run):
    tokenizer, sizes = saved(make(), tmp_path), []
    whole = tokenizer.encode("\ufffd", bos=False)[-3:]
    ids = 200 * {"replacement characters": whole, "invalid bytes": whole[-1:]}.get(run, [*tokenizer.eos_ids])
    decode = tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids, **how: sizes.append(len(ids)) or decode(ids, **how))
    text = "".join(map(tokenizer.decoder().push, ids))
    assert sum(sizes) <= 5 * len(ids)
    assert text == ("" if run == "special tokens" else 200 * "\ufffd")  # nothing waits for the end of the run


def test_a_limit_is_exact_and_bounds_the_work(tokenizer, monkeypatch):
    ids = tokenizer.encode(text := "本 ab é" * 6000)
    assert tokenizer.encode(text, limit=len(ids)) == ids
    with pytest.raises(ValueError, match=f"more than {len(ids) - 1} tokens"):
        tokenizer.encode(text, limit=len(ids) - 1)
    encode, sizes = tokenizer._encode, []
    monkeypatch.setattr(tokenizer, "_encode", lambda text: sizes.append(len(text)) or encode(text))
    with pytest.raises(ValueError, match="more than 100 tokens"):
        tokenizer.encode(text * 50, limit=100)
    assert sum(sizes) < len(text)


def test_llamas_declared_eos_is_not_overridden(tmp_path):
    tokenizer = saved(llama(), tmp_path, tokenizer_config={"eos_token": "<|eot_id|>"})
    assert (tokenizer.bos_id, tokenizer.eos_ids) == (128000, (128002,))


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ({"generation_config": {"eos_token_id": [271, 270]}}, (271, 270)),
        ({"generation_config": {"eos_token_id": 271}}, (271,)),
        ({"generation_config": {"eos_token_id": None}}, (0,)),
        (
            {
                "generation_config": {"eos_token_id": [0, 270]},
                "tokenizer_config": {"eos_token": "<|eot_id|>"},
            },
            (270, 0),
        ),
        ({"special_tokens_map": {"eos_token": {"content": "<|eot_id|>"}}}, (270,)),
    ],
)
def test_every_declared_eos_ends_the_text(tmp_path, settings, want):
    tokenizer = saved(chat(), tmp_path, **settings)
    assert tokenizer.eos_ids == want
    for eos in want:
        assert complete(tokenizer, [], [*tokenizer.encode("a"), eos, 9]) == (["a", ""], "stop")


@pytest.mark.parametrize(
    "settings", [{"tokenizer_config": {"eos_token": "<end>"}}, {"generation_config": {"eos_token_id": 999}}]
)
def test_an_eos_outside_the_vocabulary_is_reported_and_not_replaced(tmp_path, settings):
    with pytest.warns(UserWarning, match="'<end>'|999"):
        assert saved(chat(), tmp_path, **settings).eos_ids == ()


@pytest.mark.parametrize("content", [[], {"eos_token_id": "2"}, {"eos_token_id": [True]}])
def test_a_bad_generation_config_is_named(tmp_path, content):
    with pytest.raises(ValueError, match=r"generation_config\.json"):
        saved(chat(), tmp_path, generation_config=content)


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
    llama().save(str(tmp_path / "tokenizer.json"))

    def download(name, file, revision=None):
        if name == OFFICIAL[0]:
            raise OSError("gated")
        if not (tmp_path / file).exists():
            raise LocalEntryNotFoundError(file)
        return tmp_path / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    tokenizer = find_tokenizer(None, vocab_size=128256)
    assert (tokenizer.name, tokenizer.encode("7"), tokenizer.eos_ids) == (OFFICIAL[1], [128000, 7], (128001,))
    (tmp_path / "tokenizer.json").unlink()
    with pytest.warns(UserWarning, match="without a tokenizer"):
        assert find_tokenizer(None, vocab_size=128256) is None


def test_a_checkpoints_tokenizer_is_found_in_order(tmp_path):
    assert find_tokenizer(None, vocab_size=300, files={}) is None
    assert find_tokenizer(None, vocab_size=300, recorded="bytes").name == "bytes"
    files = saved(byte_level(), tmp_path).files
    assert find_tokenizer(None, vocab_size=300, recorded="a/b", files=files).name == "tokenizer.json"
    assert find_tokenizer("bytes", vocab_size=300, recorded="a/b", files=files).name == "bytes"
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


def test_offsets_point_into_the_text(tokenizer):
    ids, starts = tokenizer.encode("b🙂\nb"), tokenizer.offsets("b🙂\nb")
    assert len(starts) == len(ids) and starts == sorted(starts) and set(starts) == {0, 1, 2, 3}
