import hashlib

import pytest

from reward.errors import InputError
from reward.hashing import compute_hash
from reward.storage.forgotten_users import KEY_ENV_VAR, ForgottenUsers

USER_ID = "ann@example.com"


def record_user(directory, user_id=USER_ID):
    forgotten_users = ForgottenUsers.load(directory)
    forgotten_users.add(user_id)
    forgotten_users.save(directory)
    return (directory / "forgotten.json").read_text()


def test_the_record_has_neither_the_id_nor_a_hash_that_another_file_could_match(tmp_path):
    content = record_user(tmp_path / "first")

    assert USER_ID not in content
    assert hashlib.sha256(USER_ID.encode()).hexdigest() not in content
    assert compute_hash(USER_ID) not in content
    assert record_user(tmp_path / "second") != content


def test_the_records_of_several_directories_are_merged(tmp_path):
    record_user(tmp_path / "first")
    record_user(tmp_path / "second", "bob")

    forgotten_users = ForgottenUsers.load(tmp_path / "first", tmp_path / "second", tmp_path / "missing")

    assert forgotten_users.select_members([USER_ID, "bob", "cat", None]) == {USER_ID, "bob"}


def test_a_record_with_a_secret_cannot_be_read_without_it(tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_ENV_VAR, "first secret")
    assert "first secret" not in record_user(tmp_path)
    assert USER_ID in ForgottenUsers.load(tmp_path)

    monkeypatch.delenv(KEY_ENV_VAR)

    with pytest.raises(InputError, match=f"{KEY_ENV_VAR} that is now unset or different"):
        ForgottenUsers.load(tmp_path)


def test_a_damaged_record_is_an_error(tmp_path):
    (tmp_path / "forgotten.json").write_text(record_user(tmp_path)[:40])

    with pytest.raises(InputError, match="deleted users can return"):
        ForgottenUsers.load(tmp_path)
