"""Any order of stream operations gives what the reference gives for each stream's own history."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from mamba3_runtime import NonFiniteError, PoolFullError, StreamError
from tests.runtime.targets import VOCAB, nan_snapshot, tokens

SLOTS = 4
picks = st.integers(0, SLOTS - 1)
rows = st.builds(tokens, st.sampled_from([0, 1, 1, 1, 2, 5, 17, 33]), st.integers(0, 99))
any_open = precondition(lambda self: self.histories)


class Streams(RuleBasedStateMachine):
    def __init__(self, runtime, judge, poison):
        super().__init__()
        self.runtime, self.judge, self.poison = runtime, judge, poison
        self.histories = {runtime.open(): [] for _ in range(2)}
        self.saved = []

    def stream(self, pick):
        return list(self.histories)[pick % len(self.histories)]

    def add(self, make, history):
        if len(self.histories) == SLOTS:
            with pytest.raises(PoolFullError):
                make()
        else:
            self.histories[make()] = list(history)

    @rule()
    def open(self):
        self.add(self.runtime.open, [])

    @any_open
    @rule(chosen=st.dictionaries(picks, rows, min_size=1), last_only=st.booleans())
    def feed(self, chosen, last_only):
        inputs = {self.stream(pick): ids for pick, ids in chosen.items()}
        results = self.runtime.feed(inputs, last_only=last_only)
        for stream, ids in inputs.items():
            self.histories[stream] += ids
            assert len(results[stream]) == (min(len(ids), 1) if last_only else len(ids))
            self.judge(results[stream], self.histories[stream])

    @any_open
    @rule(token=st.integers(0, VOCAB - 1))
    def step_all_beside_a_non_finite_stream(self, token):
        inputs = dict.fromkeys(self.histories, (token,))
        if len(inputs) == SLOTS:
            results = self.runtime.sample(inputs)
        else:
            with self.runtime.restore(self.poison) as bad, pytest.raises(NonFiniteError) as caught:
                self.runtime.sample({bad: [token]} | inputs)
            results = caught.value.results
        for stream, history in self.histories.items():
            assert 0 <= results[stream] < VOCAB
            history.append(token)

    @any_open
    @rule(pick=picks)
    def refuse(self, pick):
        with pytest.raises(ValueError, match="vocabulary"):
            self.runtime.feed(dict.fromkeys(self.histories, (1,)) | {self.stream(pick): [1, VOCAB]})

    @any_open
    @rule(pick=picks)
    def fork(self, pick):
        self.add(self.stream(pick).fork, self.histories[self.stream(pick)])

    @any_open
    @rule(pick=picks)
    def snapshot(self, pick):
        self.saved.append((self.stream(pick).snapshot(), list(self.histories[self.stream(pick)])))

    @precondition(lambda self: self.saved)
    @rule(pick=picks)
    def restore(self, pick):
        snapshot, history = self.saved[pick % len(self.saved)]
        self.add(lambda: self.runtime.restore(snapshot), history)

    @any_open
    @rule(pick=picks)
    def reset(self, pick):
        self.stream(pick).reset()
        self.histories[self.stream(pick)] = []

    @any_open
    @rule(pick=picks)
    def close(self, pick):
        stream = self.stream(pick)
        stream.close()
        del self.histories[stream]
        with pytest.raises(StreamError):
            stream.feed([1])

    @invariant()
    def lengths_agree(self):
        assert all(stream.length == len(history) for stream, history in self.histories.items())

    def teardown(self):
        for stream, history in self.histories.items():
            with stream:
                self.judge(stream.feed([1, 2]), [*history, 1, 2])


def test_any_order_of_operations(target, judge):
    with target.load(max_streams=SLOTS) as runtime:
        runtime._backend.block_tokens = 32
        poison = nan_snapshot(target.bundle())
        run_state_machine_as_test(
            lambda: Streams(runtime, judge, poison),
            settings=settings(max_examples=12, stateful_step_count=30),
        )
