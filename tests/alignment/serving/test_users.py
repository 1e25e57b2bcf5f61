import shutil

import pytest

from alignment.cli import main
from alignment.storage.directory_lock import DirectoryLock
from alignment.storage.run_links import link_runs
from reward.storage.atomic_io import read_jsonl

COMMENT = "Please always answer like a pirate captain."
RESPONSE = {"prompt": "How do I store basil?", "response": "Keep it in a glass of water."}
CHAT = [{"role": "user", "content": "Rice?"}, {"role": "assistant", "content": "Boil it."}]


def list_files_with(directory, text):
    return [path for path in directory.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def get_system_message(server, upstream, user_id):
    server.create_completion(user_id)
    first_message = upstream.bodies[-1]["messages"][0]
    return first_message["content"] if first_message["role"] == "system" else ""


def test_a_comment_changes_only_its_users_next_prompt_and_survives_a_restart(
    server, start_policy_server, upstream, monkeypatch
):
    other_message = get_system_message(server, upstream, "likes-questions")
    row = {"user_id": "likes-lists", **RESPONSE, "feedback": COMMENT}

    assert server.post_votes(row) == {"votes": 1, "skipped": {}, "changed_profiles": 1}
    system_message = get_system_message(server, upstream, "likes-lists")
    assert COMMENT in system_message
    assert "Likes: numbered lists" in system_message
    assert get_system_message(server, upstream, "likes-questions") == other_message

    monkeypatch.setattr("alignment.serving.personalizer.load_checklist_reward", None)  # No model may load.
    restarted_server = start_policy_server()
    assert get_system_message(restarted_server, upstream, "likes-lists") == system_message
    assert restarted_server.post_votes(row)["changed_profiles"] == 0
    user = restarted_server.http.get("/users/likes-lists").json()
    assert [record["text"] for record in user["posted_feedback"]] == [COMMENT]
    assert len(user["run_feedback"]) == 6


def test_every_kind_of_feedback_shapes_a_new_users_profile(server, votes):
    ratings = []
    for vote in votes[:6]:
        ratings.append({"prompt": vote["prompt"], "response": vote["chosen"], "rating": 1})
        ratings.append({"prompt": vote["prompt"], "response": vote["rejected"], "rating": 0})
    follow_up = [*CHAT, {"role": "user", "content": "That was too long."}]
    cases = {
        "pairs": (votes[12:18], "Likes: follow-up questions"),
        "ratings": (ratings, "Likes: numbered lists"),
        "edit": ([{"messages": CHAT, "edit": "Steam it."}], "Steam it."),
        "follow-up": ([{"messages": follow_up}], "That was too long."),
        "custom/instructions": ([{"messages": CHAT, "custom_instructions": "I am vegan."}], "I am vegan."),
    }
    for user_id, (rows, expected) in cases.items():
        assert server.http.get(f"/users/{user_id}").status_code == 404
        server.post_votes(*({**row, "user_id": user_id} for row in rows))
        assert expected in server.get_profile(user_id)


def test_a_user_can_return_to_an_earlier_rating(server):
    for rating in (1, 1, 0, 1):
        server.post_votes({"user_id": "ann", **RESPONSE, "rating": rating})

    records = server.http.get("/v1/users/ann").json()["posted_feedback"]
    assert [record["score"] for record in records] == [1, 0, 1]
    assert [record["timestamp"] for record in records] == sorted(record["timestamp"] for record in records)


def test_a_correction_replaces_the_profile_and_later_feedback_adds_to_it(server, upstream):
    server.post_votes({"user_id": "likes-lists", **RESPONSE, "feedback": COMMENT})

    assert (
        server.http.put("/users/likes-lists", json={"profile": "Likes prose."}).json()["profile"]
        == "Likes prose."
    )
    assert "\nLikes prose.\n" in get_system_message(server, upstream, "likes-lists")
    server.post_votes({"user_id": "likes-lists", **RESPONSE, "feedback": "Too long."})
    assert server.get_profile("likes-lists") == 'Likes prose.\nHas said: "Too long."'
    assert server.http.put("/users/likes-lists", json={"profile": " "}).status_code == 422


@pytest.mark.parametrize("uses_command", [False, True])
def test_a_forgotten_user_is_in_no_file_and_no_prompt(server, upstream, run, uses_command):
    server.post_votes({"user_id": "likes-lists", **RESPONSE, "feedback": COMMENT})
    server.post_votes({"user_id": "likes-questions", **RESPONSE, "feedback": "Too long."})
    other_profile = server.get_profile("likes-questions")
    assert len(list_files_with(run, COMMENT)) == 2

    if uses_command:
        main(["forget", "--user=likes-lists", f"--output_dir={run}"])
    else:
        assert server.http.delete("/users/likes-lists").json()["deleted_rows"]["votes"] == 1

    assert list_files_with(run, COMMENT) + list_files_with(run, "likes-lists") == []
    assert len(list((run / "votes").iterdir())) == 1
    assert server.http.get("/users/likes-lists").status_code == 404
    assert get_system_message(server, upstream, "likes-lists") == get_system_message(server, upstream, None)
    assert server.get_profile("likes-questions") == other_profile


def test_a_forgotten_user_is_refused_until_readmitted(server, run):
    row = {"user_id": "likes-lists", **RESPONSE, "feedback": COMMENT}
    server.http.delete("/users/likes-lists")

    reply = server.post_votes(row, {"user_id": "likes-questions", **RESPONSE, "feedback": "Too long."})

    assert reply == {"votes": 1, "skipped": {"forgotten user": 1}, "changed_profiles": 1}
    assert server.http.put("/users/likes-lists", json={"profile": COMMENT}).status_code == 410
    assert list_files_with(run, COMMENT) == []
    assert server.http.delete("/users/likes-lists").status_code == 200
    main(["forget", "--user=likes-lists", f"--output_dir={run}", "--readmit"])
    assert server.post_votes(row)["votes"] == 1


def test_deleting_an_unknown_user_changes_nothing(server, run):
    assert server.http.delete("/users/nobody").status_code == 404
    assert not (run / "forgotten.json").exists()


def test_a_deletion_reports_the_other_runs(server, run):
    successor = shutil.copytree(run, run.with_name("successor")).resolve()
    unlinked_run = shutil.copytree(run, run.with_name("unlinked")).resolve()
    link_runs(run, successor)
    link_runs(run, unlinked_run)
    shutil.rmtree(unlinked_run / "linked-runs")
    with DirectoryLock(successor, "dpo"):
        refusal = server.http.delete("/users/likes-lists")

    reply = server.http.delete("/users/likes-lists").json()

    assert refusal.status_code == 503
    assert str(successor) in refusal.text
    assert reply["linked_runs"][str(successor)]["profiles.jsonl"] == 1
    assert list(reply["remaining_runs"]) == [str(unlinked_run)]


def test_safety_identifier_selects_the_profile_and_is_not_forwarded(server, upstream):
    expected_messages = []
    for user_id in ("likes-lists", "likes-questions"):
        server.create_completion(user_id)
        expected_messages.append(upstream.bodies[-1]["messages"])

    server.create_completion(None, safety_identifier="likes-lists")
    server.create_completion("likes-questions", safety_identifier="likes-lists")

    assert [body["messages"] for body in upstream.bodies[-2:]] == expected_messages
    assert "likes-lists" not in str(upstream.bodies)


def test_a_checklist_in_a_response_has_only_the_documented_keys(server):
    reply = server.create_completion("likes-lists", extra_body={"personal_align": {"best_of": 1}})

    keys = {key for item in reply.personal_align["checklist"] for key in item}
    assert keys == {"criterion", "label", "evidence", "avoid"}


@pytest.mark.parametrize(
    "row",
    [
        {**RESPONSE, "feedbak": COMMENT},
        {"prompt": "Tea?", "chosen": "Yes.", "rejectd": "No."},
        {**RESPONSE, "score": 1, "thumbs": "up"},
    ],
)
def test_an_error_about_keys_names_no_flag(server, row):
    response = server.http.post("/votes", json={"rows": [{"user_id": "u1", **row}]})

    message = response.json()["error"]["message"]
    assert response.status_code == 422
    assert "Check the row's keys" in message
    assert "--columns" not in message
    assert "in-memory" not in message


def test_a_profile_that_was_not_stored_is_written_for_the_next_request(server, upstream, run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("reward.checklist.writers.probe.ProbeWriter.profiles", lambda *_: [None])
        row = {"user_id": "likes-lists", **RESPONSE, "feedback": COMMENT}
        assert server.http.post("/votes", json={"rows": [row]}).status_code == 503
        assert "Likes: numbered lists" in get_system_message(server, upstream, "likes-lists")
        assert "policy_stale_profiles_total 1.0" in server.http.get("/metrics").text

    assert COMMENT in get_system_message(server, upstream, "likes-lists")


def test_feedback_adds_to_the_profile_of_a_run_that_saved_no_feedback(server, run):
    (run / "feedback.jsonl").unlink()
    shutil.rmtree(run / "reward")
    run_profile = read_jsonl(run / "profiles.jsonl")[0]["profile"]

    server.post_votes({"user_id": "likes-lists", **RESPONSE, "feedback": COMMENT})

    assert server.get_profile("likes-lists") == f'{run_profile}\nHas said: "{COMMENT}"'


def test_feedback_is_rejected_whole_if_it_is_invalid_or_the_run_is_in_use(server, run, monkeypatch):
    valid_row = {"user_id": "ann", **RESPONSE, "feedback": COMMENT}
    response = server.http.post("/votes", json={"rows": [valid_row, {**valid_row, "user_id": None}]})
    assert response.status_code == 422

    monkeypatch.setattr("alignment.serving.user_store.LOCK_TIMEOUT_SECONDS", 0)
    with DirectoryLock(run, "dpo"):
        assert server.http.post("/votes", json={"rows": [valid_row]}).status_code == 503
        assert server.create_completion("ann").choices[0].message.content == "Boil."
    assert list_files_with(run, COMMENT) == []
