"""The adapter alone, with its keys named for the class that transformers and vLLM load."""

from pathlib import Path
from typing import Any

from safetensors.torch import save

from harness.adapters.naming import find_backbone
from harness.export.source import Source, write_json
from harness.identity.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from harness.models.heads import PEFT_PREFIX


def write_peft(source: Source, folder: Path) -> None:
    adapter, (root, _) = source.adapter, find_backbone(source.consumers_model)
    trained = PEFT_PREFIX + (adapter.note.root or "")
    tensors = {root + key.removeprefix(trained): value for key, value in adapter.tensors.items()}
    config: dict[str, Any] = adapter.config | {"task_type": "CAUSAL_LM", "auto_mapping": None}
    if root != adapter.note.root or isinstance(config["target_modules"], str):
        names = [root + name for name in source.deltas]
        modules = [name.removesuffix(".weight") for name in names if name.endswith(".weight")]
        stacks = [name for name in names if not name.endswith(".weight")]
        config |= {"target_modules": sorted(modules), "target_parameters": sorted(stacks) or None}
    if source.labels:
        head = source.head("peft")
        saved = sorted({name.partition(".")[0] for name in head})
        config |= {"task_type": "SEQ_CLS", "modules_to_save": saved}
        tensors |= head
    elif root.endswith("language_model."):  # CAUSAL_LM would load the text model alone
        mapping = {"base_model_class": source.auto_class, "parent_library": "transformers"}
        config |= {"task_type": None, "auto_mapping": mapping}
    named = {PEFT_PREFIX + key: value for key, value in tensors.items()}
    # Other bytes than the adapter's own file, so that an audit tells the two apart.
    (folder / ADAPTER_WEIGHTS).write_bytes(save(named, metadata={"harness": "export"}))
    write_json(folder / ADAPTER_CONFIG, config)
    source.save_tokenizer(folder)
