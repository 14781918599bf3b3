import dataclasses
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainmod import ArtifactError
from trainmod.module import manifest
from trainmod.module.manifest import IndexRange, Manifest, MethodManifest, Port

METHOD = MethodManifest(
    inputs=(Port("x", ("n", ("*", 2, "n")), "float32"), Port("étiquette", ("n",), "int64")),
    outputs=(Port("loss", (), "float32"),),
    eval_outputs=(Port("loss", (), "float32"),),
    inference_outputs=(),
    needs={"loss": ("x", "étiquette")},
    parameters=("w",),
    buffers=(),
    symbols={"n": (1, None)},
    conditions=(("==", ("%", "n", 2), 0),),
    index_ranges=(IndexRange("étiquette", 3, -100, whole=True),),
)
MANIFEST = Manifest({"forward": METHOD}, (Port("w", (2, 3), "float32"),), "abc", 1, 2, 8)

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=5,
)


def test_a_manifest_comes_back_as_it_was():
    assert manifest.decode(manifest.encode(MANIFEST), "file") == MANIFEST


ENCODER = dataclasses.replace(METHOD, outputs=(), parameters=())


@pytest.mark.parametrize(
    ("change", "version"),
    [({}, 1), ({"planned_peak": 9}, 2), ({"methods": {"forward": METHOD, "encode": ENCODER}}, 2)],
)
def test_a_manifest_has_the_oldest_version_that_holds_it(change, version):
    changed = dataclasses.replace(MANIFEST, **change)
    text = manifest.encode(changed)
    assert json.loads(text)["version"] == version
    assert (b"planned_peak" in text) == ("planned_peak" in change)
    assert manifest.decode(text, "file") == changed


def test_a_newer_version_says_to_upgrade():
    text = manifest.encode(MANIFEST).replace(b'"version":1', b'"version":3,"more":0')
    with pytest.raises(ArtifactError, match=r"version 3, newer.*Upgrade"):
        manifest.decode(text, "file")


def test_metadata_past_the_limit_is_refused_unread():
    with pytest.raises(ArtifactError, match="limit of 16 MiB"):
        manifest.decode(b"[" * (manifest.SIZE_LIMIT + 1), "file")


def test_deep_nesting_is_refused():
    with pytest.raises(ArtifactError, match="metadata"):
        manifest.decode(b"[" * 100_000, "file")


@pytest.mark.parametrize(
    "change",
    [
        {"parameters": ("other",)},
        {"parameters": ()},
        {"buffers": ("w",)},
        {"inference_outputs": ("logits",)},
        {"needs": {"loss": ("y",)}},
        {"inputs": METHOD.inputs * 2},
        {"conditions": (("**", 1, 2),)},
        {"outputs": (Port("loss", (-1,), "float32"),)},
        {"outputs": (Port("loss", (), "object"),)},
    ],
    ids=str,
)
def test_tables_that_contradict_each_other_are_refused(change):
    wrong = dataclasses.replace(MANIFEST, methods={"f": dataclasses.replace(METHOD, **change)})
    with pytest.raises(ArtifactError, match="damaged"):
        manifest.decode(manifest.encode(wrong), "file")


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 20), min_size=1, max_size=7), JSON)
def test_any_value_in_any_place_is_read_faithfully_or_refused(route, value):
    document = node = json.loads(manifest.encode(MANIFEST))
    for step in route:
        if isinstance(node, dict | list) and node:
            parent, key = node, (list(node)[step % len(node)] if isinstance(node, dict) else 0)
            node = parent[key]
    parent[key] = value
    try:
        decoded = manifest.decode(json.dumps(document), "file")
    except ArtifactError:
        return
    assert json.loads(manifest.encode(decoded)) == document
