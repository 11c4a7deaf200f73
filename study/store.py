"""Files that appear whole or not at all, named by their content, and made only once."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.utils import WeakFileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

FORMAT = 1  # of result.json, model.safetensors, predictions.npz and checkpoints
ROOT = Path(__file__).parent.parent


def digest(*parts: Any) -> str:
    """A short name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def file_digest(path: Path) -> str:
    """A short name for a file's content. A process reads each version of a file once."""
    stat = path.stat()
    return content_digest(path.resolve(), stat.st_size, stat.st_mtime_ns)


@cache
def content_digest(path: Path, size: int, modified_ns: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:20]


def array_digest(x: Any) -> str:
    return hashlib.sha256(x.tobytes()).hexdigest()[:20]


def code_digest(*files: str) -> str:
    """People edit this code, so what it made earlier is stale once it changes."""
    return digest([file_digest(ROOT / f"{name}.py") for name in files])


@contextmanager
def whole(path: Path) -> Iterator[Path]:
    """A hidden name to write a file or folder under. It takes its real name once complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        os.replace(partial, path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with whole(path) as partial:
        partial.write_text(text, "utf-8", newline="\n")


def lock(path: Path) -> AbstractContextManager:
    """Wait until no other process is making `path`. A killed process lets go."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return WeakFileLock(path.with_name(f".{path.name}.lock"))


def check_format(path: Path, version: object) -> None:
    if version != FORMAT:
        raise ValueError(f"{path} has format {version}, and this release reads format {FORMAT}")


def save(path: Path, arrays: Mapping[str, Any], **notes: Any) -> None:
    """Arrays or tensors, with notes in JSON, as one safetensors file."""
    tensors = {name: torch.as_tensor(x).contiguous() for name, x in arrays.items()}
    with whole(path) as partial:
        save_file(tensors, partial, {"notes": json.dumps({"format": FORMAT, **notes})})


def load(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """What `save` wrote. The tensors are memory-mapped."""
    try:
        with safe_open(path, "pt") as file:
            notes = json.loads((file.metadata() or {}).get("notes", "{}"))
            check_format(path, notes.get("format"))
            return {name: file.get_tensor(name) for name in file.keys()}, notes
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
