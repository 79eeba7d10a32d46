"""What must change a digest, and what must not. The properties are seeded."""

import hashlib
import json
import math
import os
import random
import struct
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import rfc8785
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from harness.errors import UsageError
from harness.identity import cache
from harness.identity.adapter import adapter_digest
from harness.identity.artifacts import identify, identify_cached
from harness.identity.canonical import digest_parsed, digest_value, jsonable, same_value
from harness.identity.strict_json import MAX_DEPTH, load_object
from harness.identity.weights import MAX_HEADER_BYTES, digest_weights

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)

plain_text = st.text("ab1.e-:, ", max_size=6) | st.sampled_from(["NaN", "1.0", "Infinity"])
leaves = st.none() | st.booleans() | st.integers() | st.floats() | plain_text


def values(text):
    return st.recursive(
        leaves | text, lambda inner: st.lists(inner) | st.dictionaries(text, inner), max_leaves=8
    )


arrays = st.builds(
    lambda data, dtype: np.frombuffer(data[: len(data) // 4 * 4], dtype),
    st.binary(min_size=4, max_size=32),
    st.sampled_from(["<f4", "<f2", "<i4", "u1"]),
)
tensor_sets = st.dictionaries(
    st.text("abc.é", min_size=1, max_size=4), arrays, min_size=1, max_size=5
)


def stored(*shards, metadata=None):
    with tempfile.TemporaryDirectory() as folder:
        for number, shard in enumerate(shards):
            save_file(shard, f"{folder}/{number}.safetensors", metadata)
        return digest_weights(Path(folder))


def raw_file(path, header, data=b""):
    header = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)
    return path


@settings(seeded, max_examples=150)
@given(values(plain_text) | values(st.text(max_size=4)))
@example([1.0, -0.0, 1e-7, 1e-6, 1e-5, 1e16, 1e21, 2**53, -(2**53), 2**53 - 1, 0.1, 100.0])
@example({"\U0001f600": 1, "\uffff": 2, "\x7f": '"1.0"'})
@example({'"\\': ["\\", 1.0, '\\"1.0', "é\n\x00\x1f\u2028", 1e-7], "é": '"', "z": 2.0})
def test_the_fast_digest_of_parsed_json_is_rfc_8785(value):
    expected = hashlib.sha256(rfc8785.dumps(jsonable(value))).hexdigest()
    assert digest_parsed(json.loads(json.dumps(value))) == expected == digest_value(value)


def test_the_fast_digest_agrees_on_every_character_and_on_numbers_of_every_size():
    one_unit = [chr(point) for point in range(0x10000) if not 0xD800 <= point < 0xE000]
    draw = random.Random(0)
    floats = [*struct.unpack("2000d", draw.randbytes(16_000)), math.inf, -math.inf, math.nan]
    floats += [sign * 10.0**power for power in range(-30, 30) for sign in (1, -1, 1.5)]
    edges = [sign * 2**power for power in (0, 53, 63, 64, 200) for sign in (1, -1)]
    numbers = [*floats, *(edge + step for edge in edges for step in (-1, 0, 1)), 0.0, -0.0, True]
    keys = draw.sample(one_unit, 2000)
    planes = [{chr(plane << 16): 1, "\uffff": 2} for plane in range(1, 17)]
    for value in ("".join(one_unit), dict.fromkeys(keys, 1), numbers, *planes):
        assert digest_parsed(value) == hashlib.sha256(rfc8785.dumps(jsonable(value))).hexdigest()


@pytest.mark.parametrize("value", [["\ud800"], {"\udfff": 1}, {"a": "\ud83d\ude00"}], ids=ascii)
def test_the_fast_digest_refuses_a_surrogate(value):
    with pytest.raises(UsageError, match="no canonical JSON form"):
        digest_parsed(value)


@pytest.mark.parametrize("innermost", ["[]", "{}", "[1]", '{"a":"b"}'])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_json_may_be_nested_to_the_limit_and_no_further(opening, closing, innermost):
    def nested(depth):
        return f'{{"a":{opening * (depth - 2)}{innermost}{closing * (depth - 2)}}}'.encode()

    assert load_object(nested(MAX_DEPTH), "it")
    with pytest.raises(UsageError, match="nested more than"):
        load_object(nested(MAX_DEPTH + 1), "it")


@seeded
@given(st.dictionaries(plain_text, leaves, min_size=1), leaves)
def test_key_order_does_not_change_a_digest_and_a_value_does(mapping, other):
    assert digest_value(dict(reversed(mapping.items()))) == digest_value(mapping)
    key = next(iter(mapping))
    assume(jsonable(mapping[key]) != jsonable(other))
    assert digest_value(mapping | {key: other}) != digest_value(mapping)


def test_true_is_not_one_and_large_integers_stay_apart():
    assert not same_value(True, 1)
    assert not same_value("1", 1)
    assert same_value(1.0, 1)
    assert not same_value(2**53, 2**53 + 1)


@seeded
@given(tensor_sets, st.integers(0, 5))
def test_sharding_and_metadata_do_not_change_the_weights_digest(tensors, cut):
    items = list(tensors.items())
    by_definition = digest_value(
        {
            name: {
                "dtype": {"f4": "F32", "f2": "F16", "i4": "I32", "u1": "U8"}[array.dtype.str[1:]],
                "shape": list(array.shape),
                "sha256": hashlib.sha256(array.tobytes()).hexdigest(),
            }
            for name, array in items
        }
    )
    assert stored(tensors) == by_definition
    assert stored(dict(items[cut:]), dict(items[:cut]), metadata={"a": "b"}) == by_definition


@seeded
@given(tensor_sets, st.integers(0, 255))
def test_a_bit_a_name_a_shape_or_a_type_changes_the_weights_digest(tensors, bit):
    name, array = next(iter(tensors.items()))
    flipped = bytearray(array.tobytes())
    flipped[bit // 8 % len(flipped)] ^= 1 << bit % 8
    rest = {other: value for other, value in tensors.items() if other != name}
    variants = [
        tensors,
        rest | {name: np.frombuffer(flipped, array.dtype)},
        rest | {name + "x": array},
        rest | {name: array.reshape(1, -1)},
        rest | {name: array.view(f"<u{array.itemsize}" if array.itemsize > 1 else "i1")},
        rest,
    ]
    assert len({stored(variant) for variant in variants}) == len(variants)


def test_header_order_does_not_matter_and_a_tensor_may_span_blocks(tmp_path):
    data = np.random.default_rng(0).bytes((3 << 20) + 5)
    header = {
        "b": {"dtype": "U8", "shape": [len(data) - 2], "data_offsets": [2, len(data)]},
        "a": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]},
        "empty": {"dtype": "U8", "shape": [0], "data_offsets": [len(data), len(data)]},
    }
    parts = {"a": data[:2], "b": data[2:], "empty": b""}
    expected = {
        name: {"dtype": "U8", "shape": [len(part)], "sha256": hashlib.sha256(part).hexdigest()}
        for name, part in parts.items()
    }
    assert digest_weights(raw_file(tmp_path / "w", header, data)) == digest_value(expected)


CONFIG = {"r": 8, "lora_alpha": 16, "target_modules": list("qkv"), "rank_pattern": {"a": 1, "b": 2}}


@seeded
@given(st.permutations("qkv"), st.text(max_size=5))
def test_target_order_paths_and_versions_do_not_change_an_adapter(order, text):
    noise = {"base_model_name_or_path": text, "peft_version": text, "use_dora": False, "new": None}
    resaved = CONFIG | noise | {"target_modules": list(order), "bias": "none"}
    assert adapter_digest("w", resaved) == adapter_digest("w", CONFIG)


@pytest.mark.parametrize(
    "change",
    [
        {"lora_alpha": 32},
        {"use_rslora": True},
        {"fan_in_fan_out": True},
        {"target_modules": ["q"]},
        {"rank_pattern": {"b": 2, "a": 1}},
        {"layers_to_transform": 0},
        {"init_lora_weights": "pissa"},
        {"a_later_field": 1},
    ],
    ids=str,
)
def test_what_changes_the_maths_changes_the_adapter(change):
    assert adapter_digest("w", CONFIG | change) != adapter_digest("w", CONFIG)


ENTRY = '{"dtype":"U8","shape":[1],"data_offsets":[0,1]}'


@pytest.mark.parametrize(
    ("header", "data", "message"),
    [
        (f'{{"a":{ENTRY}}}', b"", "not a whole"),
        (f'{{"a":{ENTRY}}}', b"xx", "not a whole"),
        (f'{{"a":{ENTRY},"a":{ENTRY}}}', b"x", "duplicate key 'a'"),
        ('{"a":' + "[" * 100_000, b"", "nested"),
    ],
    ids=["short", "long", "duplicate", "deep"],
)
def test_a_bad_safetensors_file_is_named(tmp_path, header, data, message):
    with pytest.raises(UsageError, match=message):
        digest_weights(raw_file(tmp_path / "w.safetensors", header.encode(), data))


def test_an_oversized_header_is_refused_unread(tmp_path):
    with (tmp_path / "w").open("wb") as stream:
        stream.write(struct.pack("<Q", MAX_HEADER_BYTES + 1))
        stream.truncate(MAX_HEADER_BYTES + 100)
    with pytest.raises(UsageError, match="over the limit"):
        digest_weights(tmp_path / "w")


def test_a_tensor_in_two_shards_is_refused():
    with pytest.raises(UsageError, match="in both"):
        stored({"a": np.zeros(1)}, {"a": np.ones(1)})


def test_links_are_followed_and_a_dangling_one_is_named(tmp_path):
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    save_file({"a": np.ones(2)}, tmp_path / "blobs/abc")
    (tmp_path / "snapshot/model.safetensors").symlink_to("../blobs/abc")
    assert identify(tmp_path / "snapshot")["weights"] == stored({"a": np.ones(2)})
    (tmp_path / "blobs/abc").unlink()
    with pytest.raises(UsageError, match=r"model.safetensors is a dangling link to ../blobs/abc"):
        identify(tmp_path / "snapshot")


def test_a_link_to_its_own_folder_is_refused(tmp_path):
    (tmp_path / "again").symlink_to(".")
    with pytest.raises(UsageError, match="link to a folder that contains it"):
        identify(tmp_path)


def test_the_cache_sees_an_edit_that_keeps_size_mtime_and_inode(tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_SETTLE_NS", 20_000_000)
    path = tmp_path / "data"
    path.write_bytes(b"one")
    time.sleep(0.05)
    assert identify_cached(path) == identify(path)
    assert len(list((tmp_path / "cache").iterdir())) == 1
    before = path.stat()
    path.write_bytes(b"two")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert identify_cached(path)["sha256"] == hashlib.sha256(b"two").hexdigest()
