"""The record of the users who were deleted from a directory, which names none of them.

It has a keyed hash of each ID. That answers whether a given ID was deleted, so anyone who has the file can
test a guessed ID, unless `PERSONAL_ALIGN_FORGET_KEY` was set: the hashes then depend on that secret.
"""

import hashlib
import hmac
import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel, ValidationError

from reward.errors import InputError, format_validation_error
from reward.storage.artifacts import check_format
from reward.storage.atomic_io import DamagedFileError, write_json

FORMAT_VERSION = 1
FORGOTTEN_USERS_FILE = "forgotten.json"
SKIP_FORGOTTEN_USER = "forgotten user"  # The reason in the `skipped` counts of `POST /votes`.
KEY_ENV_VAR = "PERSONAL_ALIGN_FORGET_KEY"


class _HashSet(BaseModel):
    """The hashes that share a salt and a secret. The field names are stored keys.

    Attributes:
        salt: A random value, so that records of different teams cannot be matched.
        key_check: The hash of the empty ID if a secret was set, which detects a missing or different one.
        hashes: The hashes of the IDs. They are stored sorted, which hides the order of the deletions.
    """

    salt: str
    key_check: str | None
    hashes: set[str]

    def hash_user_id(self, user_id: str) -> str:
        secret = "" if self.key_check is None else os.environ.get(KEY_ENV_VAR, "")
        key = (self.salt + secret).encode(errors="surrogatepass")
        return hmac.digest(key, user_id.encode(errors="surrogatepass"), "sha256").hex()


class _Record(BaseModel):
    format: int
    sets: list[_HashSet]


class ForgottenUsers:
    """A set of user IDs that supports `in` and `len`, but cannot be listed."""

    def __init__(self) -> None:
        self._sets_by_salt: dict[str, _HashSet] = {}

    @classmethod
    def load(cls, *directories: Path) -> ForgottenUsers:
        """Read the union of the users who were deleted from `directories`.

        Raises:
            InputError: If a record is damaged, or was written with another `PERSONAL_ALIGN_FORGET_KEY`.
        """
        forgotten_users = cls()
        for directory in directories:
            for hash_set in _read_sets(directory / FORGOTTEN_USERS_FILE):
                forgotten_users._sets_by_salt.setdefault(hash_set.salt, hash_set).hashes |= hash_set.hashes
        return forgotten_users

    def __contains__(self, user_id: object) -> bool:
        if not isinstance(user_id, str):
            return False
        return any(item.hash_user_id(user_id) in item.hashes for item in self._sets_by_salt.values())

    def __len__(self) -> int:
        return sum(len(hash_set.hashes) for hash_set in self._sets_by_salt.values())

    def select_members(self, user_ids: Iterable[str | None]) -> set[str | None]:
        """Return the IDs among `user_ids` that were deleted. Each distinct ID is hashed once."""
        return {user_id for user_id in set(user_ids) if user_id in self}

    def add(self, user_id: str) -> None:
        """Add a user, with the secret in `PERSONAL_ALIGN_FORGET_KEY` if it is set."""
        if user_id in self:
            return
        has_secret = bool(os.environ.get(KEY_ENV_VAR))
        for hash_set in self._sets_by_salt.values():
            if (hash_set.key_check is not None) == has_secret:
                break
        else:
            hash_set = _HashSet(salt=secrets.token_hex(16), key_check=None, hashes=set())
            if has_secret:
                hash_set.key_check = ""  # Any value other than None makes the next hash use the secret.
                hash_set.key_check = hash_set.hash_user_id("")
            self._sets_by_salt[hash_set.salt] = hash_set
        hash_set.hashes.add(hash_set.hash_user_id(user_id))

    def readmit_user(self, user_id: str) -> None:
        """Remove a user, and keep the length, from which an update detects deletions that weights reflect."""
        for hash_set in self._sets_by_salt.values():
            user_hash = hash_set.hash_user_id(user_id)
            if user_hash not in hash_set.hashes:
                continue
            # Deterministic, so that the records of linked runs stay equal.
            placeholder = user_hash
            while placeholder in hash_set.hashes:
                placeholder = hashlib.sha256(placeholder.encode()).hexdigest()
            hash_set.hashes.remove(user_hash)
            hash_set.hashes.add(placeholder)

    def save(self, directory: Path) -> None:
        """Write `forgotten.json` to `directory`, unless the set is empty."""
        sets = [{**item.model_dump(), "hashes": sorted(item.hashes)} for item in self._sets_by_salt.values()]
        if sets:
            write_json(directory / FORGOTTEN_USERS_FILE, {"format": FORMAT_VERSION, "sets": sets})


def _read_sets(path: Path) -> list[_HashSet]:
    if not path.exists():
        return []
    try:
        sets = _Record.model_validate(check_format(path, FORMAT_VERSION)).sets
    except (DamagedFileError, ValidationError) as error:
        cause = format_validation_error(error) if isinstance(error, ValidationError) else error.args[1]
        remedy = "Restore it. Without it, deleted users can return through an old log."
        raise DamagedFileError(path, cause, remedy) from None
    for hash_set in sets:
        if hash_set.key_check is not None and hash_set.key_check != hash_set.hash_user_id(""):
            raise InputError(
                f"{path} was written with a {KEY_ENV_VAR} that is now unset or different. Set the same value."
            )
    return sets
