"""Writes a run's weights, tokenizer and settings as a folder for transformers, or its adapter for PEFT."""

import importlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.text import MIB

from . import chat, tensors, tokenizer
from .model_config import CONFIG, Table, read_json
from .weights import GENERATION_CONFIG, LICENCES, TOKENIZER_FILES, Named, Trained, matching

# A file is made in memory.
_SHARD_BYTES = 256 * MIB


def _write_json(path: Path, table: Table) -> None:
    path.write_text(json.dumps(table, indent=2) + "\n")


def _cast(named: Named, dtype: str) -> Named:
    importlib.import_module("ml_dtypes")
    for name, tensor in named:
        cast = np.ascontiguousarray(tensor, dtype)
        if not np.isfinite(cast).all():
            raise BadInput(f"{name} has values that are not finite in {dtype}")
        yield name, cast


def _shards(named: Named) -> Iterator[dict[str, Any]]:
    shard: dict[str, Any] = {}
    for name, tensor in named:
        if shard and sum(each.nbytes for each in (*shard.values(), tensor)) > _SHARD_BYTES:
            yield shard
            shard.clear()
        shard[name] = tensor
    yield shard


def _save(shard: dict[str, Any], path: Path) -> None:
    importlib.import_module("safetensors.numpy").save_file(shard, path, {"format": "pt"})
    # The library makes it private, whatever the umask.
    path.chmod(path.parent.stat().st_mode & 0o666)


def _write_tensors(named: Named, folder: Path) -> None:
    contents, size = list[list[str]](), 0
    for shard in _shards(named):
        _save(shard, folder / str(len(contents)))
        contents.append(list(shard))
        size += sum(each.nbytes for each in shard.values())
        print(f"{size / 1e9:.1f} GB", flush=True)
    if len(contents) == 1:
        (folder / "0").rename(folder / tensors.WHOLE)
        return
    places: dict[str, str] = {}
    for number, names in enumerate(contents):
        path = (folder / str(number)).rename(
            folder / f"model-{number + 1:05}-of-{len(contents):05}.safetensors"
        )
        places |= dict.fromkeys(names, path.name)
    _write_json(folder / tensors.INDEX, {"metadata": {"total_size": size}, "weight_map": places})


def _copy(source: Path, patterns: tuple[str, ...], folder: Path) -> None:
    for name in matching((path.name for path in source.iterdir() if path.is_file()), patterns):
        shutil.copyfile(source / name, folder / name)


def _write_tokenizer(model: Trained, folder: Path) -> Any:
    """A model's own files stay as they were published, so that any transformers that read them still does."""
    if not model.tokenizer:
        return None
    loaded = tokenizer.load(model.tokenizer)
    words = tokenizer.for_transformers(loaded)
    if loaded.huggingface is not None and Path(model.tokenizer).is_dir():
        _copy(Path(model.tokenizer), TOKENIZER_FILES, folder)
    else:
        words.save_pretrained(folder)
    return words


def generation_settings(folder: Path | None, config: Any, words: Any) -> Table:
    """The model's own, which also stop at the ends that a run with the tokenizer `words` teaches."""
    settings: Table = {}
    if folder and (folder / GENERATION_CONFIG).exists():
        settings = read_json(folder / GENERATION_CONFIG)
    own = settings.get("eos_token_id", config.eos_token_id if folder else None)
    ends = own if isinstance(own, list) else [own]
    if words is not None:
        ends = [*ends, words.eos_token_id, chat.end_of_turn(words)]
        settings.setdefault("bos_token_id", words.bos_token_id)
    ends = [each for each in dict.fromkeys(ends) if each is not None]
    return {**settings, "eos_token_id": ends[0] if len(ends) == 1 else ends or None}


def write_model(model: Trained, folder: Path, dtype: str) -> None:
    words = _write_tokenizer(model, folder)
    _write_tensors(_cast(model.tensors(folder), dtype), folder)
    settings = generation_settings(model.base.folder if model.base else None, model.config, words)
    _write_json(folder / GENERATION_CONFIG, settings)
    # `auto_map` names code in the model's folder, which is neither needed nor copied.
    table = {key: value for key, value in model.table.items() if key != "auto_map"}
    if model.base:
        _copy(model.base.folder, LICENCES, folder)
    else:
        table |= {key: settings.get(key) for key in ("bos_token_id", "eos_token_id")}
    _write_json(folder / CONFIG, {**table, "torch_dtype": dtype, "dtype": dtype})


def _write_adapter(model: Trained, folder: Path, dtype: str, origin: Table) -> None:
    _write_tokenizer(model, folder)
    _save(dict(_cast(model.adapter_tensors(), dtype)), folder / "adapter_model.safetensors")
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": origin["name"],
        "revision": origin["commit"],
        "r": model.lora["rank"],
        "lora_alpha": model.lora["alpha"],
        "lora_dropout": model.lora["dropout"],
        "target_modules": model.lora["targets"],
        "inference_mode": True,
    }
    _write_json(folder / "adapter_config.json", settings)


def answer(request: Table) -> Table:
    model, folder = Trained(request["source"]), Path(request["folder"])
    if request["adapter"]:
        _write_adapter(model, folder, request["dtype"], request["source"]["origin"])
    else:
        write_model(model, folder, request["dtype"])
    return {"options": model.options}
