"""Files and frames to typed columns, and atomic output. No other package parses text."""

import os
import secrets
import shutil
from pathlib import Path

from evenhand._errors import InputError


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace `path` by one rename, keeping its permissions and any symbolic link to it."""
    target = Path(os.path.realpath(path))
    temporary_path = target.with_name(f".evenhand-{secrets.token_hex(8)}.tmp")
    if isinstance(content, str):
        content = content.encode(errors="backslashreplace")
    try:
        with temporary_path.open("xb") as file:
            if os.path.exists(target):
                shutil.copymode(target, temporary_path)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
    finally:
        temporary_path.unlink(missing_ok=True)
