from reward import MixedReward, RemoteReward, load_reward
from reward.evaluation.checklist_methods import compute_length_rewards
from reward.serving.remote import TOKEN_ENV_VAR

TOKEN = "a-secret-of-sixteen-characters"


def test_a_remote_reward_is_saved_without_its_token(server, tmp_path, monkeypatch):
    monkeypatch.setenv(TOKEN_ENV_VAR, TOKEN)
    server.start(MixedReward([compute_length_rewards]), token=TOKEN)
    expected = compute_length_rewards(prompts=["Tea?"], completions=["Boil water."])

    RemoteReward(server.url, deadline=7, name="served").save_pretrained(tmp_path)
    reward = load_reward(tmp_path)

    assert [path.name for path in tmp_path.iterdir()] == ["reward.json"]
    assert TOKEN not in (tmp_path / "reward.json").read_text()
    assert (reward.__name__, reward.deadline) == ("served", 7)
    assert reward(["Tea?"], ["Boil water."]) == expected
    assert load_reward(server.url)(["Tea?"], ["Boil water."]) == expected
