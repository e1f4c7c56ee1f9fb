"""The real lm-evaluation-harness against a real server. It brings some 70 packages, so it is not in `dev`:

pip install 'lm-eval[api]' && pytest -m large tests/runtime/server/test_lm_eval.py
"""

import json
import os
import shutil
import subprocess

import pytest
import torch

from mamba3_export import export_checkpoint
from mamba3_model import Mamba3LM
from tests.runtime.serving import NAME, in_process
from tests.support import ROOT

pytestmark = [pytest.mark.large, pytest.mark.skipif(not shutil.which("lm_eval"), reason="needs lm-eval[api]")]
CHECKPOINT = ROOT / "samples" / "tiny-lm" / "checkpoint"
QUESTIONS = [
    {"text": "It was the best of", "choices": ["times", "tmies", "the"]},
    {"text": "She opened the", "choices": ["door", "droo", "café"]},
    {
        "text": "He said that he would not, and then he said it again. " * 12 + "I do not",
        "choices": ["know", "wonk"],
    },
]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": [",", "."], "max_gen_toks": 24, "do_sample": False},
    },
    "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
}


def run_harness(folder, url, tasks=TASKS, batch_size=4):
    folder.mkdir(exist_ok=True)
    data = folder / "questions.jsonl"
    data.write_text("\n".join(map(json.dumps, QUESTIONS)))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
    }
    for task, fields in TASKS.items():
        (folder / f"{task}.yaml").write_text(
            json.dumps({"task": task, "doc_to_text": "text"} | common | fields)
        )
    model = f"model={NAME},base_url={url}/v1/completions,custom_prefix_token_id=10"
    options = ["--model", "local-completions", "--model_args", model, "--tasks", ",".join(tasks)]
    options += [
        "--include_path",
        folder,
        "--batch_size",
        str(batch_size),
        "--log_samples",
        "--output_path",
        folder,
    ]
    offline = {"HF_HOME": str(folder / "home"), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    subprocess.run(["lm_eval", *options], env=os.environ | offline, check=True, timeout=600)
    files = {task: next(folder.rglob(f"samples_{task}_*.jsonl")) for task in tasks}
    return {task: list(map(json.loads, file.read_text().splitlines())) for task, file in files.items()}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    pytest.importorskip("fastapi")
    return export_checkpoint(CHECKPOINT, tmp_path_factory.mktemp("lm") / "bundle", dtype="f32")


def test_the_cache_changes_no_score_and_a_question_is_fed_once(tmp_path, bundle):
    def score(name, batch_size, *options):
        with in_process(tmp_path, *options, bundle=bundle) as server:
            samples = run_harness(tmp_path / name, server.url, ["choose"], batch_size)["choose"]
            fed = server.metrics()["mamba3_tokens_total"]
        print(f"{name}: {fed:.0f} tokens fed")
        rows = [row for sample in samples for row in sample["filtered_resps"]]
        return fed, [float(logprob) for logprob, _ in rows], [greedy for _, greedy in rows]

    contexts = [len(x["text"].encode()) for x in QUESTIONS for _ in x["choices"]]
    endings = sum(len(f" {choice}".encode()) for x in QUESTIONS for choice in x["choices"])
    once = sum(len(x["text"].encode()) for x in QUESTIONS) + endings
    print(f"contexts once and every ending: {once} tokens")
    fed, logprobs, greedy = score("cache off", 16, "--cache-mib=0")
    assert fed == sum(contexts) + endings
    # When choices come one by one, the first doesn't show where its context ends, so the server guesses.
    for name, batch_size, limit in (("in one batch", 16, once), ("one by one", 1, once + endings)):
        fed, *scores = score(name, batch_size)
        print(
            f"{name}: off by at most {max(abs(a - b) for a, b in zip(scores[0], logprobs, strict=True)):.0e}"
        )
        assert fed <= limit and scores == [pytest.approx(logprobs, abs=1e-4), greedy]


@torch.no_grad()
def test_it_gets_the_references_log_likelihoods(tmp_path, bundle):
    with in_process(tmp_path, bundle=bundle) as server:
        samples = run_harness(tmp_path, server.url)
    model, errors = Mamba3LM.from_pretrained(CHECKPOINT), []

    def reference(context, ending):
        ids, count = torch.tensor(list((context + ending).encode())), len(ending.encode())
        rows = model(ids[None]).logits[0, -count - 1 : -1, :256].log_softmax(-1)
        return rows.gather(1, ids[-count:, None]).sum().item(), rows.argmax(1).equal(ids[-count:])

    for question, chosen, written, rolled in zip(QUESTIONS, *samples.values(), strict=True):
        for choice, (logprob, greedy) in zip(question["choices"], chosen["filtered_resps"], strict=True):
            want, want_greedy = reference(question["text"], f" {choice}")
            errors.append(abs(float(logprob) - want))
            assert str(greedy) == str(want_greedy)
        errors.append(abs(float(rolled["filtered_resps"][0]) - reference("\n", question["text"])[0]))
        (text,) = written["filtered_resps"]
        assert not text or reference(question["text"], text)[1]
    assert any(sample["filtered_resps"][0] for sample in samples["write"])
    print(f"{len(errors)} log-likelihoods, off by at most {max(errors):.1e}")
    assert max(errors) < 1e-3
