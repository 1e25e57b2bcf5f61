"""The reward server stores no feedback of a deleted user."""

from pathlib import Path

from fastapi.testclient import TestClient

from reward import ChecklistReward
from reward.serving.server import create_app
from reward.storage.forgotten_users import ForgottenUsers

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "fixtures" / "format_1"
VOTE = {"prompt": "Tea?", "chosen": "Yes.", "rejected": "No."}


def test_votes_of_a_user_who_is_deleted_while_it_runs_are_skipped_and_counted(tmp_path):
    catalog = str(FIXTURE_DIRECTORY / "catalog.yaml")
    reward = ChecklistReward(FIXTURE_DIRECTORY / "models/judge", catalog, quality_floor=False)
    saved_votes = []
    app = create_app(reward, save_votes=saved_votes.extend, record_directories=[tmp_path])
    forgotten_users = ForgottenUsers()
    forgotten_users.add("u1")
    forgotten_users.save(tmp_path)

    with TestClient(app, base_url="http://127.0.0.1") as client:
        response = client.post("/votes", json={"rows": [{"user_id": name, **VOTE} for name in ("u1", "u2")]})

    assert response.json() == {"votes": 1, "skipped": {"forgotten user": 1}}
    assert [vote.user_id for vote in saved_votes] == ["u2"]
    assert reward.history.by_user.keys() == {"u2"}
