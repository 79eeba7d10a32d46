"""GGUF exports, as llama.cpp's own programs read them."""

import contextlib
import json
import re
import subprocess
import sys
from pathlib import Path

import gguf
import psutil
import pytest
import torch
import transformers as hf
from tokenizers import (
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from harness.errors import UsageError
from harness.evaluation.reference_rows import describe_prompt
from harness.export.gguf import layouts, programs
from harness.export.gguf.vocabulary import _PRE_TOKENIZERS
from harness.export.scoring import find_prompt_fault
from harness.identity.files import digest_file
from harness.serving.scoring import Question
from harness.tasks.generate import Exchange
from tests.export.sources import ROW, adapt, contents, distance, write
from tests.models.checkpoints import SPECIAL, TEMPLATE, byte_tokenizer, store
from tests.models.published import write_published
from tests.tasks.chats import call, dialogue, read, says, settings

pytestmark = pytest.mark.filterwarnings("ignore")
# llama.cpp quantizes rows in blocks of 32.
SIZES = {"vocab_size": 448, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
QWEN = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 128}
QWEN |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
UNEQUAL = QWEN | {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "equal": ("qwen3_5_text", QWEN | {"linear_num_key_heads": 2, "linear_num_value_heads": 2}),
    "unequal": ("qwen3_5_text", UNEQUAL),
}
TEXTS = [
    "It's 2027, and they'LL pay $12345.60 - won't they?",
    "  two  spaces\tand a tab\n\n\nthree breaks \r\n",
    "Tromsø, 東京, हिन्दी, naïve 🙂",
    "<turn>user\nab abab</turn>\n<turn>",
]
CLOSE = 0.02


def write_base(folder, name="llama", tokenizer=None, **changes):
    kind, settings = MODELS[name]
    config = hf.AutoConfig.for_model(kind, **json.loads(json.dumps(SIZES | settings | changes)))
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config)
    tensors = {
        key: (0.15 * torch.randn(x.shape) + (x.ndim == 1) * x.detach().clamp(-1, 1)).bfloat16()
        for key, x in model.named_parameters()
    }
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    store(folder, tensors, 2)
    return folder


def as_served(source, form, quantize=None):
    folder = write(source, source.base.with_name(form), form, quantize)
    files = ("model.gguf", None) if form == "gguf" else ("base.gguf", folder / "adapter.gguf")
    with programs.serving(folder / files[0], files[1], 64, 1) as server:
        return server.next_tokens(ROW)


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_the_adapters_probabilities(tmp_path, name):
    base = write_base(tmp_path / "base", name)
    _, unadapted = adapt(base, std=0.0)
    source, adapted = adapt(base, std=0.1, rslora=name == "qwen3")
    for form in ("gguf", "gguf-lora"):
        listed = as_served(source, form)
        assert distance(listed, adapted) < CLOSE < 0.1 * distance(listed, unadapted), form


@pytest.mark.parametrize(
    ("name", "layout", "method", "form"),
    [
        ("llama", layouts.Llama, "rows", "gguf"),
        ("llama3", layouts.Llama, "derived", "gguf"),
        ("unequal", layouts.Qwen35, "rows", "gguf"),
        ("unequal", layouts.Qwen35, "columns", "gguf-lora"),
    ],
)
def test_without_its_reordering_it_is_far_off(tmp_path, monkeypatch, name, layout, method, form):
    source, adapted = adapt(write_base(tmp_path / "base", name))
    monkeypatch.delattr(layout, method)
    assert distance(as_served(source, form), adapted) > 5 * CLOSE


def test_llama_quantize_quantizes_it_to_the_same_bytes_at_a_recorded_version(tmp_path):
    source, adapted = adapt(write_base(tmp_path / "base", "unequal"))
    assert distance(as_served(source, "gguf", "q8_0"), adapted) < 10 * CLOSE
    assert contents(tmp_path / "gguf") == contents(write(source, tmp_path / "2", "gguf", "q8_0"))
    types = {x.tensor_type.name for x in gguf.GGUFReader(tmp_path / "gguf/model.gguf").tensors}
    assert types == {"Q8_0", "F32"}
    versions = programs.versions(quantizes=True)
    unnamed = digest_file(programs.find_program("llama-quantize"))  # newer ones print no version
    assert versions["llama-quantize"] in (versions["llama-server"], unnamed)


def trained_tokenizer(steps):
    """With merges that cross every boundary which a wrong splitting rule would move."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=440, special_tokens=SPECIAL, initial_alphabet=alphabet)
    pairs = [text[i : i + 2] for text in TEXTS[:3] for i in range(len(text))]
    tokenizer.train_from_iterator(pairs, trainer)
    known = {"ByteLevel": [], "Digits": [pre_tokenizers.Digits(individual_digits=True)]}
    first = known.get(steps[0], [pre_tokenizers.Split(Regex(steps[0]), "isolated")])
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex="ByteLevel" in steps)
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.Sequence([*first, last]),
        decoders.ByteLevel(),
    )
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")


def sentencepiece():
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("a", "b"), ("▁", "a"), ("ab", "ab")]
    pieces = [*SPECIAL, "<unk>", *(f"<0x{n:02X}>" for n in range(256)), *"▁theabn"]
    pieces += map("".join, merges)
    model = models.BPE({x: i for i, x in enumerate(pieces)}, merges, byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    tokenizer.post_processor = processors.TemplateProcessing("<turn> $A", None, [("<turn>", 1)])
    tokens = {"eos_token": "<end>", "bos_token": "<turn>", "unk_token": "<unk>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **tokens)


def llama_tokenize(tmp_path, tokenizer, texts):
    source, _ = adapt(write_base(tmp_path / "base", tokenizer=tokenizer), template=None)
    model = write(source, tmp_path / "out", "gguf") / "model.gguf"
    command = [programs.find_program("llama-tokenize"), "-m", model, "--ids", "--stdin"]
    command += ["--no-escape", "--log-disable"]
    outputs = (subprocess.run(command, input=x.encode(), capture_output=True) for x in texts)
    return [json.loads(done.stdout) for done in outputs]


@pytest.mark.parametrize("steps", _PRE_TOKENIZERS, ids=_PRE_TOKENIZERS.values())
def test_its_token_ids_are_llama_tokenizes(tmp_path, steps):
    tokenizer = trained_tokenizer(steps)
    found = llama_tokenize(tmp_path, tokenizer, TEXTS)
    assert found == list(map(tokenizer.encode, TEXTS))
    for other in _PRE_TOKENIZERS.keys() - {steps}:
        assert found != list(map(trained_tokenizer(other).encode, TEXTS))


def test_those_of_sentencepiece_are_too(tmp_path):
    tokenizer, texts = sentencepiece(), ["the abab a then", TEXTS[0], TEXTS[2]]
    assert llama_tokenize(tmp_path, tokenizer, texts) == list(map(tokenizer.encode, texts))


def chat_faults(tmp_path, template, exchanges, tokenizer=None):
    source, _ = adapt(write_base(tmp_path / "base", tokenizer=tokenizer), template=template)
    model = write(source, tmp_path / "out", "gguf") / "model.gguf"
    questions = [
        Question(x.id, describe_prompt(source.format, x), None, [], None, None) for x in exchanges
    ]
    with programs.serving(model, None, 64, 1) as server:
        return [find_prompt_fault(server, source, [one]) for one in questions]


@pytest.mark.parametrize("name", ["llama3_1", "llama3_2", "qwen2_5", "qwen3", "qwen3_5_think"])
def test_a_published_template_gives_a_chat_and_a_tool_call_the_same_tokens(tmp_path, name):
    found = list(Path(sys.prefix, "lm-eval").glob(f"**/trl/chat_templates/{name}.jinja"))
    if not found:
        pytest.skip("TRL, which ships the templates, is installed by `make test`")
    tool = {"name": "look", "description": "Looks.", "parameters": {"type": "object"}}
    tools = json.dumps([{"type": "function", "function": tool}])
    calls = says("assistant", "", tool_calls=[call({"town": "Tromsø", "days": 2}, "look")])
    chat = [*dialogue("Hi", "Hello", "Rain?"), calls, says("tool", "Dry"), says("assistant", "No")]
    rows = [
        Exchange("plain", "1", "2"),
        *read(tmp_path, settings(), {"messages": chat, "tools": tools}),
    ]
    tokenizer = byte_tokenizer()
    tokenizer.bos_token = "<turn>"
    assert chat_faults(tmp_path, found[0].read_text(), rows, tokenizer) == [None, None]


def test_sentencepiece_gets_no_space_after_a_special_token(tmp_path):
    template = "<turn>{% for m in messages %} {{ m.content }}<end>{% endfor %}"
    rows = [Exchange("1", "the ab", "then")]
    assert chat_faults(tmp_path, template, rows, sentencepiece()) == [None]


def test_a_row_that_llama_cpp_spells_otherwise_is_shown(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace("q", "k")
    rows = [Exchange("7", "unique", "2"), Exchange("8", "same", "2")]
    wrong, right = chat_faults(tmp_path, TEMPLATE, rows, tokenizer)
    assert re.search("its tokenizer changes .* row 7 .* with '.*unique.*' for '.*unikue", wrong)
    assert right is None


def test_it_has_the_template_and_ends_where_training_did(tmp_path):
    source, _ = adapt(write_base(tmp_path / "base"))
    fields = gguf.GGUFReader(write(source, tmp_path / "out", "gguf") / "model.gguf").fields
    assert fields["tokenizer.chat_template"].contents() == TEMPLATE
    assert [fields[f"tokenizer.ggml.{x}_token_id"].contents() for x in ("eos", "eot")] == [2, 0]


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("mistral", {"sliding_window": 8}, "would ignore its sliding_window"),
        ("llama", {"hidden_act": "gelu"}, "in place of its gelu"),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0}}, "rope_type, yarn"),
        ("equal", {"linear_value_head_dim": 16}, "linear_value_head_dim differ"),
    ],
)
def test_a_setting_that_it_cannot_hold_is_refused_by_name(tmp_path, name, changes, cause):
    source, _ = adapt(write_base(tmp_path / "base", name, **changes))
    with pytest.raises(UsageError, match=f"GGUF cannot hold this model: .*{cause}"):
        write(source, tmp_path / "out", "gguf")


def test_so_are_a_classifier_another_family_and_an_unknown_splitting_rule(tmp_path):
    write_published(tmp_path / "gemma", "gemma-2-2b")
    cases = {
        "it is a classifier": (write_base(tmp_path / "base"), ["kind"]),
        "it is a gemma2": (tmp_path / "gemma", []),
        "its pre-tokenizer": (write_base(tmp_path / "x", tokenizer=trained_tokenizer(["."])), []),
    }
    for cause, (base, heads) in cases.items():
        with pytest.raises(UsageError, match=cause):
            write(adapt(base, heads=heads)[0], tmp_path / "out", "gguf-lora")
        assert not (tmp_path / "out").exists()


def test_the_server_does_not_outlive_an_export_that_is_killed(tmp_path):
    model = write(adapt(write_base(tmp_path / "base"))[0], tmp_path / "out", "gguf") / "model.gguf"
    script = "import sys, time; from harness.export.gguf.programs import started\n"
    script += "with started(['--model', sys.argv[1]], 'k'): print(flush=True); time.sleep(60)"
    with subprocess.Popen([sys.executable, "-c", script, model], stdout=subprocess.PIPE) as export:
        export.stdout.readline()
        (server,) = (x for x in psutil.Process(export.pid).children() if x.name() == "llama-server")
        export.kill()
    with contextlib.suppress(psutil.NoSuchProcess):  # or it has ended, and nobody has reaped it
        psutil.wait_procs([server], timeout=5)
        assert server.status() == psutil.STATUS_ZOMBIE


def test_without_llama_cpp_it_says_what_to_install(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UsageError, match="llama-server on PATH"):
        programs.versions(quantizes=False)
