"""Writing a new directory atomically, without replacing an existing one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from alignment.storage.output_directory import DIRECTORY_NAMES, RUN_FILE
from reward.errors import InputError
from reward.storage.atomic_io import TEMPORARY_SUFFIX


def validate_destination(output_directory: Path) -> None:
    """Check that `stage_directory` can create `output_directory`.

    Raises:
        InputError: If it has content, cannot be replaced by a rename, or is in a directory that a run
            manages.
    """
    path = output_directory.resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"--output_dir {output_directory} already exists. Choose a new directory.")
    if path.is_mount() or path == Path.cwd():
        raise InputError(
            f"--output_dir {output_directory} is a mount point or the working directory, which cannot be "
            "written atomically. Pass a subdirectory of it."
        )
    for directory in (path, *path.parents):
        if directory.name in DIRECTORY_NAMES and (directory.parent / RUN_FILE).exists():
            raise InputError(
                f"--output_dir {output_directory} is within {directory}, which a run can replace or delete. "
                "Choose another directory."
            )


@contextmanager
def stage_directory(output_directory: Path) -> Iterator[Path]:
    """Yield an empty directory, and rename it to `output_directory` if the block raises no exception.

    Raises:
        InputError: If another process wrote to `output_directory` in the meantime.
    """
    path = output_directory.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(TEMPORARY_SUFFIX, f".{path.name}.", path.parent) as temporary_directory:
        # Unlike the temporary directory, a subdirectory gets the default permissions.
        staging_directory = Path(temporary_directory, "model")
        staging_directory.mkdir()
        yield staging_directory
        _finalize_files(staging_directory)
        try:
            staging_directory.rename(path)  # This fails if `path` is anything but an empty directory.
        except OSError:
            validate_destination(output_directory)
            raise


def clear_directory(directory: Path) -> None:
    """Delete the content of a staging directory."""
    shutil.rmtree(directory)
    directory.mkdir()


def _finalize_files(directory: Path) -> None:
    """Flush each file, and give it the default permissions: safetensors files are private to their owner."""
    file_mode = directory.stat().st_mode & 0o666
    for path in directory.rglob("*"):
        if path.is_file():
            path.chmod(file_mode)
            with path.open("r+b") as file:
                os.fsync(file.fileno())
