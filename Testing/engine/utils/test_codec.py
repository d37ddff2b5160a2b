"""The codec's rules for keys, and its round trip through JSON."""

import json
import os
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dcclnet_core.utils.codec import decode, encode, format_hash_input, replace_by_keys, stored_keys, stored_options


class Mode(Enum):
    FAST = "f"
    SLOW = "s"


@stored_options(type_name="OldLeaf")
@stored_keys("value", color="colour", cache=None)
@dataclass(frozen=True)
class Leaf:
    color: str
    value: int = 0
    cache: str = field(default="", compare=False)


@stored_options(required_keys=("leaf",), ignore_unknown_keys=True)
@stored_keys("mode", "paths", "tags", "pairs", "by_index", optional_leaf="leaf")
@dataclass(frozen=True)
class Tree:
    mode: Mode
    paths: list[Path]
    tags: frozenset[str]
    pairs: tuple[tuple[int, Leaf], ...]
    by_index: dict[int, Leaf]
    optional_leaf: Leaf | None = None


LEAVES = st.builds(Leaf, st.text(), st.integers())
TREES = st.builds(
    Tree,
    st.sampled_from(Mode),
    st.lists(st.text("ab/").map(Path)),
    st.frozensets(st.text()),
    st.lists(st.tuples(st.integers(), LEAVES)).map(tuple),
    st.dictionaries(st.integers(), LEAVES),
    st.none() | LEAVES,
)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(TREES)
def test_record_round_trips_through_json(tree):
    assert decode(Tree, json.loads(json.dumps(encode(tree), default=os.fspath))) == tree


def test_stored_keys_replace_field_names_in_field_order():
    leaf = Leaf("red", 2, "not stored")
    assert list(encode(leaf).items()) == [("colour", "red"), ("value", 2)]
    assert replace_by_keys(leaf, {"colour": "blue"}) == Leaf("blue", 2)
    assert format_hash_input([(leaf,), "é"]) == "[(OldLeaf(colour='red', value=2),), '\\xe9']"


@pytest.mark.parametrize("data", [{}, {"colour": "red", "color": "red"}, ["red"], None])
def test_decode_rejects_missing_keys_unknown_keys_and_non_mappings(data):
    with pytest.raises(TypeError):
        decode(Leaf, data)


def test_stored_options_change_the_rules_for_missing_and_unknown_keys():
    assert decode(Leaf, {"colour": "red"}) == Leaf("red", 0)
    data = {"mode": "f", "paths": [], "tags": [], "pairs": [], "by_index": {}, "unknown": 1}
    assert decode(Tree, data | {"leaf": None}).mode is Mode.FAST
    with pytest.raises(TypeError, match="leaf"):
        decode(Tree, data)


@pytest.mark.parametrize(
    ("names", "keys"), [(["first"], {}), (["first", "second", "third"], {}), (["first"], {"second": "first"})]
)
def test_stored_keys_must_match_fields_one_to_one(names, keys):
    @dataclass
    class Record:
        first: int
        second: int

    with pytest.raises(TypeError, match="stored_keys"):
        stored_keys(*names, **keys)(Record)


def test_added_key_is_stored_and_hashed_only_if_it_differs_from_its_default():
    @stored_options(type_name="Patch", keys_omitted_at_default=("depth",))
    @stored_keys("width", "depth")
    @dataclass
    class Patch:
        width: int
        depth: int | None = None

    assert (encode(Patch(4)), format_hash_input(Patch(4))) == ({"width": 4}, "Patch(width=4)")
    assert decode(Patch, encode(Patch(4, 2))) == Patch(4, 2)
