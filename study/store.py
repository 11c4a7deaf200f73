"""Files that appear whole or not at all, and names for the content and the code that made them.

`import study` imports this file, so torch and the hub's locks are imported where they are used.
"""

import ast
import csv
import errno
import hashlib
import io
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from study.text import Refusal, cell

if TYPE_CHECKING:
    from torch import Tensor

# Of result.json, analysis.json, model.safetensors, predictions.npz and checkpoints. Each earlier
# one still opens; docs/files.md says how they differ.
FORMAT = 3

WORKSHOP = ".partial-"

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


def stamp(path: Path) -> tuple[int, ...]:
    """Changes whenever a file is written to, even if it is then put back as it was."""
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino


def file_digest(path: Path) -> str:
    """A short name for a file's content. A process reads each version of a file once."""
    return _content_digest(path.resolve(), stamp(path))


@cache
def _content_digest(path: Path, version: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:20]


def _logic(node: Any) -> Any:
    """A syntax tree as lists, the same on every Python, without what cannot change a result.

    That is docstrings, and the wording of refusals and of help.
    """
    if isinstance(node, list):
        return [part for part in map(_logic, node) if part]
    if isinstance(node, ast.Raise):
        return "raise"
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return None
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):  # some versions put empty text in an f-string
        return _logic([part for part in node.values if getattr(part, "value", None) != ""])
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "_setting":
        return _logic(node.args[0])  # a Config field's default
    if isinstance(node, ast.AST):  # later versions have more fields, which are empty
        parts = {name: _logic(part) for name, part in ast.iter_fields(node)}
        return [type(node).__name__, {name: part for name, part in parts.items() if part}]
    return node


@cache
def _logic_digest(source: bytes) -> str:
    return digest(_logic(ast.parse(source)))


def code_digest(*places: str) -> str:
    """A name for what these source files, and all those in these folders, do.

    People edit this code, also while it runs. So call this once, at the top of a module that has
    just imported the files. If one changed since `import study`, either version may be the one in
    memory, and the name is that of neither.
    """
    versions = []
    for path, source in sorted(SOURCE_AT_START.items()):
        if any(path.is_relative_to(ROOT / place) for place in places):
            versions.append(sorted({_logic_digest(source), _logic_digest(path.read_bytes())}))
    return digest(versions)


# Writing and reading


def _clear_partials(folder: Path) -> None:
    """Remove what killed runs left half written. A live run holds its workshop's lock."""
    for workshop in folder.glob(f"{WORKSHOP}*"):
        with suppress(OSError):  # it is in use, gone, or someone else's
            if (workshop / ".locked").exists() or time.time() - workshop.stat().st_mtime > 60:
                with _file_lock(workshop / ".lock", timeout_s=0.01):
                    shutil.rmtree(workshop)


@contextmanager
def _workshop(folder: Path) -> Iterator[Path]:
    """A hidden folder inside `folder`, in which files are written before they get their place."""
    folder.mkdir(parents=True, exist_ok=True)
    _clear_partials(folder)
    workshop = folder / f"{WORKSHOP}{uuid.uuid4().hex[:8]}"
    workshop.mkdir()
    try:
        with _file_lock(workshop / ".lock"):
            (workshop / ".locked").touch()
            yield workshop
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # a failed write does not name its file
            error.filename = str(folder)
        raise
    finally:
        shutil.rmtree(workshop, ignore_errors=True)


@contextmanager
def whole(path: Path) -> Iterator[Path]:
    """A name to write a file or folder under. It takes its real name once it is complete."""
    with _workshop(path.parent) as workshop:
        partial = workshop / f"new-{path.name}"
        yield partial
        if partial.is_file():  # safetensors ignores the umask, which the folder has followed
            with suppress(PermissionError):  # some file systems have no modes
                partial.chmod(workshop.stat().st_mode & 0o666)
        os.replace(partial, path)


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """`whole`, for a folder. One that is there already stays: a shell may be in it."""
    if not path.exists():
        with whole(path) as partial:
            partial.mkdir()
            yield partial
        return
    with _workshop(path) as workshop:
        yield workshop
        for file in filter(Path.is_file, [*workshop.rglob("[!.]*")]):
            goal = path / file.relative_to(workshop)
            goal.parent.mkdir(parents=True, exist_ok=True)
            os.replace(file, goal)


def is_occupied(path: Path) -> bool:
    """Whether it is anything but a new or an empty folder."""
    return path.is_file() or any(path.glob("[!.]*"))


def write_text(path: Path, text: str) -> None:
    with whole(path) as partial:
        partial.write_text(text, "utf-8", newline="\n")


def plain(value: Any) -> Any:
    """What strict JSON keeps of a value: tuples become lists, and NaN becomes None."""
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)


def to_json(value: Any) -> str:
    return json.dumps(plain(value), indent=1) + "\n"


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """NaN becomes an empty cell, and text stays text in a spreadsheet."""
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    for row in plain(rows):
        writer.writerow({key: cell(x) if isinstance(x, str) else x for key, x in row.items()})
    write_text(path, buffer.getvalue())


def _file_lock(path: Path, timeout_s: float | None = None) -> AbstractContextManager:
    from huggingface_hub.utils import WeakFileLock

    return WeakFileLock(path, timeout=timeout_s)


def lock(path: Path) -> AbstractContextManager:
    """Wait until no other process is making `path`. A killed process lets go."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return _file_lock(path.with_name(f".{path.name}.lock"))


class Damaged(Refusal):
    """A stored file cannot be read."""


def if_whole[Content](read: Callable[[Path], Content], path: Path) -> Content | None:
    """read(path), or None if the file is missing or damaged."""
    with suppress(FileNotFoundError, Damaged):
        return read(path)
    return None


def cached[Content](
    path: Path, read: Callable[[Path], Content], make: Callable[[], object]
) -> Content:
    """read(path), after one process has called `make` if the file is missing or damaged."""
    content = if_whole(read, path)
    if content is not None:
        return content
    with lock(path):
        if if_whole(read, path) is None:  # or another process was first
            make()
    return read(path)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise Damaged(f"{path} is damaged: {error}") from None


def check_format(path: Path, version: object) -> None:
    if not isinstance(version, int):
        raise Damaged(f"{path} is damaged, or another program's: it has no format version")
    if not 1 <= version <= FORMAT:
        raise Refusal(f"{path} has format {version}, and this release reads up to {FORMAT}")


def save(path: Path, arrays: Mapping[str, Any], **notes: Any) -> None:
    """Arrays or tensors, with notes in JSON, as one safetensors file."""
    import torch
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    tensors = {name: torch.as_tensor(x).contiguous() for name, x in arrays.items()}
    with whole(path) as partial:
        try:
            save_file(tensors, partial, {"notes": json.dumps({"format": FORMAT, **notes})})
        except SafetensorError as error:  # it has the system's error only as text
            number = re.search(r"(?:os error|code:) (\d+)", str(error))
            if number is None:
                raise
            raise OSError(int(number[1]), os.strerror(int(number[1])), str(path)) from None


def load(path: Path) -> tuple[dict[str, Tensor], Any]:
    """The tensors and the notes that `save` wrote. The tensors are memory-mapped."""
    from safetensors import SafetensorError, safe_open

    path.open("rb").close()  # safetensors reports a file that is not ours to read as missing
    try:
        with safe_open(path, "pt") as file:
            notes = json.loads((file.metadata() or {}).get("notes", "{}"))
            check_format(path, notes.get("format"))
            return {name: file.get_tensor(name) for name in file.keys()}, notes
    except (SafetensorError, json.JSONDecodeError) as error:
        raise Damaged(f"{path} is damaged: {error}") from None
