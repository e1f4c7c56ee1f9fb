"""The prefix cache's index, against a plain list of the held prefixes."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mamba3_runtime.scheduling.prefixes import ID_TYPE, MIN_GAIN, PrefixTree, shared_prefixes

IDS = st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=7).map(tuple)


def common(a, b):
    return max(length for length in range(min(len(a), len(b)) + 1) if a[:length] == b[:length])


def spelled(node):
    return tuple(int(id) for part in reversed(list(node.lineage())) for id in part.edge)


def nodes_under(node):
    return [node, *(x for child in node.children.values() for x in nodes_under(child))]


@settings(max_examples=100)
@given(st.lists(st.tuples(st.sampled_from("ab"), IDS) | st.integers(0, 99), max_size=25))
def test_the_tree_agrees_with_a_list(steps):
    tree, held = PrefixTree(), []
    for step in steps:
        if isinstance(step, tuple):
            key, ids = step
            want = max((common(ids, x) for k, x, _ in held if k == key), default=0)
            assert tree.match(key, np.array(ids, ID_TYPE)) == want
            held.append((key, ids, tree.hold(key, np.array(ids, ID_TYPE))))
        elif held:
            tree.release(held.pop(step % len(held))[2])
        for key, ids, node in held:
            assert (spelled(node), node.depth) == (ids, len(ids))
            assert node.holds == sum((k, x) == (key, ids) for k, x, _ in held)
            want = {x for k, x, _ in held if k == key and ids[: len(x)] == x}
            assert {spelled(x) for x in node.lineage() if x.holds} == want
        nodes = [node for root in tree.roots.values() for node in nodes_under(root)[1:]]
        assert set(tree.roots) == {key for key, _, _ in held}
        assert all(node.holds or len(node.children) > 1 for node in nodes)
        distinct = {(key, ids[:end]) for key, ids, _ in held for end in range(1, len(ids) + 1)}
        assert sum(len(node.edge) for node in nodes) == len(distinct)
        assert all(node.edge.base is None for node in nodes), "a view would keep a whole prompt alive"


@settings(max_examples=100)
@given(st.lists(IDS, max_size=8))
def test_shared_prefixes_are_where_any_two_prompts_part(prompts):
    prompts = [np.repeat(prompt, MIN_GAIN).tolist() for prompt in prompts]
    for at, (prompt, got) in enumerate(zip(prompts, shared_prefixes(prompts), strict=True)):
        others = prompts[:at] + prompts[at + 1 :]
        assert got == sorted({common(prompt, other) for other in others} - {0})


def test_shared_prefixes_are_few_and_apart():
    lengths = shared_prefixes([[7] * length + [8] for length in range(200)])[-1]
    assert lengths == list(range(196 - 7 * MIN_GAIN, 197, MIN_GAIN))
