"""Small checkpoints with tokenizers, laid out on disk as published ones are."""

import json

import torch
import transformers as hf
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from harness.models.families import family_of
from harness.models.loading import read_text_config

SPECIAL = ["<end>", "<turn>", "</turn>"]
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
_DECODER = {
    "vocab_size": 264,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
_HYBRID = _DECODER | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_GPT2 = {"vocab_size": 264, "n_embd": 32, "n_layer": 2, "n_head": 4, "eos_token_id": 0}
BUILDERS = {
    "wrapper": lambda: hf.Qwen3_5ForConditionalGeneration(
        hf.Qwen3_5Config(text_config=_HYBRID, vision_config=_VISION | {"out_hidden_size": 32})
    ),
    "qwen": lambda: hf.Qwen3_5ForCausalLM(hf.Qwen3_5TextConfig(**_HYBRID)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**_DECODER, tie_word_embeddings=True)),
    "llama-bare": lambda: hf.LlamaModel(hf.LlamaConfig(**_DECODER)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**_GPT2, bos_token_id=0)),
    "granite": lambda: hf.GraniteForCausalLM(
        hf.GraniteConfig(**_DECODER, logits_scaling=2.0, attention_multiplier=0.1)
    ),
    # It ignores the value that Granite divides by.
    "unscaled": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**_DECODER, logits_scaling=2.0)),
}
_KEPT_IN_FP32 = ("A_log", "linear_attn.norm.weight")


def byte_tokenizer(template=TEMPLATE):
    """A token a byte, and one for `ab`, so that a text has two spellings."""
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=template
    )


def write_checkpoint(folder, name, *, shards=2, seed=0):
    """Gives the tensors that it stored."""
    torch.manual_seed(seed)
    model = BUILDERS[name]()
    tensors = {}
    for key, tensor in model.named_parameters():
        values = 0.2 * torch.randn(tensor.shape) if tensor.ndim > 1 else tensor.detach()
        tensors[key] = values + 1e-4 if key.endswith(_KEPT_IN_FP32) else values.bfloat16()
    if name == "wrapper":
        tensors["mtp.fc.weight"] = torch.ones(2, 2).bfloat16()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    store(folder, tensors, shards)
    return tensors


def store(folder, tensors, shards):
    for old in folder.glob("model*.safetensors*"):
        old.unlink()
    names = [f"model.safetensors-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    places = {key: names[index % shards] for index, key in enumerate(tensors)}
    for name in names:
        own = {key: tensor for key, tensor in tensors.items() if places[key] == name}
        save_file(own, folder / name, metadata={"format": "pt"})
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_proxy(base, folder, device, seed, *, remote_code):
    config = read_text_config(base, remote_code=remote_code)
    family_of(base).write_proxy(base, config, folder, device, seed, remote_code=remote_code)
