"""Writing a library's files, and never over a user's own."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from graphc.files import replacing

_MANIFEST = ".graphc-export"  # what an export wrote, with a digest of each


def write(folder: Path, files: Mapping[str, bytes]) -> None:
    """An earlier export's files are replaced or removed, unless they have been changed since."""
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    earlier = _manifest(folder)
    ours = {name for name, digest in earlier.items() if _has(folder / name, digest)}
    paths = {name: folder / name for name in files.keys() - ours}
    foreign = [
        name
        for name, path in paths.items()
        if (path.is_symlink() or path.exists()) and not _has(path, digests[name])
    ]
    foreign += {
        str(parent)
        for name in files
        for parent in Path(name).parents
        if (folder / parent).exists() and not (folder / parent).is_dir()
    }
    if foreign:
        raise FileExistsError(
            f"export would overwrite {', '.join(str(folder / name) for name in sorted(foreign))}, which it "
            "did not write, or which changed since; move that away, or name another folder"
        )
    for name, content in {**files, _MANIFEST: json.dumps(digests, indent=1).encode()}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder / name) as temporary:
            temporary.write_bytes(content)
    for name in ours - files.keys():
        (folder / name).unlink()


def _manifest(folder: Path) -> dict[str, str]:
    if not (path := folder / _MANIFEST).is_file():
        return {}
    try:
        listed = dict(json.loads(path.read_bytes()))
        return {
            name: listed[name]
            for name in listed
            if (folder / name).resolve().is_relative_to(folder.resolve())
        }
    except (ValueError, TypeError):
        raise FileExistsError(f"{path} is not a list of exported files; remove it") from None


def _has(path: Path, digest: str) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == digest
