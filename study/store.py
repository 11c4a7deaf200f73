"""Files that appear whole or not at all, and names for the content and the code that made them.

`import study` imports this file, so torch and the hub's locks are imported where they are used.
"""

from __future__ import annotations

import ast
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

# Of result.json, model.safetensors, predictions.npz and checkpoints. Format 1 differs only in the
# shape of the convolutions' weights.
FORMAT = 2
READABLE_FORMATS = (1, 2)

ROOT = Path(__file__).parent.parent
METHOD_FILES = ("dsi24.py", "llama_embed.py", "silentread.py", "eval.py")
SOURCE_AT_START = {
    path: path.read_bytes()
    for path in [*(ROOT / name for name in METHOD_FILES), *ROOT.glob("study/**/*.py")]
}


# Names


def digest(*parts: Any) -> str:
    """A short name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def array_digest(x: Any) -> str:
    return hashlib.sha256(x.tobytes()).hexdigest()[:20]


def file_digest(path: Path) -> str:
    """A short name for a file's content. A process reads each version of a file once."""
    stat = path.stat()
    return _content_digest(path.resolve(), stat.st_size, stat.st_mtime_ns)


@cache
def _content_digest(path: Path, size: int, modified_ns: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:20]


class _Logic(ast.NodeTransformer):
    """Drops what cannot change a result: docstrings, and the wording of refusals and of help."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        return ast.Raise()

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if ast.unparse(node.func) == "_setting":  # a Config field: keep only its default
            return node.args[0]
        return self.generic_visit(node)


@cache
def _logic(source: bytes, without: tuple[str, ...]) -> str:
    tree = ast.parse(source)
    tree.body = [node for node in tree.body if not getattr(node, "name", "").startswith(without)]
    return ast.unparse(_Logic().visit(tree))


def code_digest(*files: str, without: tuple[str, ...] = ()) -> str:
    """A name for what source files do, apart from functions whose names start as in `without`.

    People edit this code, also while it runs. So call this once, at the top of a module that has
    just imported the files. If one changed since `import study`, either version may be the one in
    memory, and the name is that of neither.
    """
    versions = []
    for path in (ROOT / name for name in files):
        sources = {SOURCE_AT_START[path], path.read_bytes()}
        versions.append(sorted({_logic(source, without) for source in sources}))
    return digest(versions)


# Writing and reading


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


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """`whole`, for a folder that is new or empty. An empty one stays: a shell may be in it."""
    if not path.exists():
        with whole(path) as partial:
            partial.mkdir()
            yield partial
        return
    partial = path / f".{uuid.uuid4().hex[:8]}-partial"
    partial.mkdir()
    try:
        yield partial
        for item in partial.iterdir():
            os.replace(item, path / item.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with whole(path) as partial:
        partial.write_text(text, "utf-8", newline="\n")


def plain(value: Any) -> Any:
    """What strict JSON keeps of a value: tuples become lists, and NaN becomes None."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)


def to_json(value: Any) -> str:
    return json.dumps(plain(value), indent=1) + "\n"


def lock(path: Path) -> AbstractContextManager:
    """Wait until no other process is making `path`. A killed process lets go."""
    from huggingface_hub.utils import WeakFileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    return WeakFileLock(path.with_name(f".{path.name}.lock"))


def check_format(path: Path, version: object) -> None:
    if version not in READABLE_FORMATS:
        raise ValueError(f"{path} has format {version}, and this release reads up to {FORMAT}")


def save(path: Path, arrays: Mapping[str, Any], **notes: Any) -> None:
    """Arrays or tensors, with notes in JSON, as one safetensors file."""
    import torch
    from safetensors.torch import save_file

    tensors = {name: torch.as_tensor(x).contiguous() for name, x in arrays.items()}
    with whole(path) as partial:
        save_file(tensors, partial, {"notes": json.dumps({"format": FORMAT, **notes})})


def load(path: Path) -> tuple[dict[str, Tensor], Any]:
    """The tensors and the notes that `save` wrote. The tensors are memory-mapped."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            notes = json.loads((file.metadata() or {}).get("notes", "{}"))
            check_format(path, notes.get("format"))
            return {name: file.get_tensor(name) for name in file.keys()}, notes
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
