"""DPO pairs from sampled completions, from refined drafts, and from the users' votes.

Pairs that are built separately for each user mostly teach what all users prefer. So each prompt is also
sampled for contrast users, and every user in the group ranks the same candidates. A completion that is chosen
for one user is then rejected for another, and the policy can fit both pairs only by using the profile.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched, chain, islice

from alignment.config.arguments import PairArguments
from alignment.data.contrast_users import select_contrast_users
from alignment.inference.refinement import refine_drafts
from alignment.inference.sampler import Sampler
from alignment.run.counters import RunCounter
from alignment.scoring.scorer import Scorer, Task
from alignment.storage.provenance import Provenance, sort_user_ids
from alignment.training.rows import PairDropReason, PreferencePair
from reward.data import Query
from reward.hashing import compute_hash
from reward.models.protocol import Generation
from reward.tool_use import parse_completion, split_tools


@dataclass(frozen=True)
class CandidateSet:
    """The distinct completions from which one pair is selected.

    Attributes:
        task: The user's query.
        completions: The candidates.
        rewards: Their rewards, with None for a failed judgment. None instead of a list if the user ranked
            the completions, which are then in the order chosen, rejected.
        source_users_by_text: For a completion that the task shares with others, the users whose prompt,
            profile or few-shot examples it was sampled with.
    """

    task: Task
    completions: Sequence[Generation]
    rewards: Sequence[float | None] | None
    source_users_by_text: Mapping[str, set[str | None]] = field(default_factory=dict)


def build_contrast_groups(
    queries: Sequence[Query],
    scorer: Scorer,
    sampler: Sampler,
    contrast_users: int,
    earlier_user_ids: Collection[str] = (),
) -> list[list[Task]]:
    """Group the tasks that share a prompt, and will share their candidates.

    Args:
        queries: The training queries.
        scorer: Writes the checklists.
        sampler: Sets the maximum prompt length.
        contrast_users: The number of users in a group besides the first.
        earlier_user_ids: Users who may be contrast users although they have no query.

    Returns:
        Groups of at most `contrast_users + 1` tasks: first those of users who submitted the prompt, then
        those of contrast users. Tasks with no checklist or too long a prompt are left out.
    """
    query_user_ids = {query.user_id for query in queries}
    user_ids = sorted(scorer.history.by_user.keys() & query_user_ids.union(earlier_user_ids))
    query_groups = _group_queries(queries, user_ids, contrast_users + 1, scorer.resources.provenance)
    tasks = iter(scorer.build_tasks(chain.from_iterable(query_groups)))
    groups = []
    for query_group in query_groups:
        group = sampler.filter_by_prompt_length(islice(tasks, len(query_group)))
        if group:
            groups.append(group)
    return groups


def _group_queries(
    queries: Sequence[Query], user_ids: Sequence[str], group_size: int, provenance: Provenance
) -> list[list[Query]]:
    """Split each prompt's queries into groups, and fill an incomplete group with contrast users."""
    queries_by_prompt: dict[str, list[Query]] = {}
    for query in queries:
        queries_by_prompt.setdefault(compute_hash(query.prompt), []).append(query)

    groups = []
    for prompt_queries in queries_by_prompt.values():
        prompt_user_ids = {query.user_id for query in prompt_queries}
        for batch in batched(prompt_queries, group_size):
            group = list(batch)
            for user_id in select_contrast_users(batch[0], user_ids, group_size):
                if user_id not in prompt_user_ids and len(group) < group_size:
                    contrast_query = Query(user_id, batch[0].prompt)
                    provenance.add_sources(contrast_query, [query.user_id for query in batch])
                    group.append(contrast_query)
            groups.append(group)
    return groups


def build_pairs(
    groups: Sequence[Sequence[Task]], scorer: Scorer, sampler: Sampler, options: PairArguments
) -> list[PreferencePair]:
    """Build distinct preference pairs from each of `options.pair_sources`, and count the dropped ones.

    Args:
        groups: The result of `build_contrast_groups`.
        scorer: Scores the completions.
        sampler: Samples them.
        options: The sources, their settings, and `min_margin`.

    Returns:
        The pairs, in the order of their sources.
    """
    tasks = list(chain.from_iterable(groups))
    candidate_builders = {
        "samples": lambda: _build_sampled_candidates(groups, scorer, sampler, options),
        "refined": lambda: _build_refined_candidates(tasks, scorer, sampler, options),
        "votes": lambda: _build_voted_candidates(tasks, scorer),
    }
    pairs_by_hash: dict[str, PreferencePair] = {}
    for source in dict.fromkeys(options.pair_sources):
        for candidates in candidate_builders[source]():
            pair = _select_pair(candidates, options.min_margin, source, scorer.resources.provenance)
            if isinstance(pair, PairDropReason):
                scorer.counters.add(RunCounter.PAIRS_DROPPED, detail=pair.value)
                continue
            pair_hash = compute_hash(pair["prompt"], pair["chosen"], pair["rejected"])
            if pair_hash in pairs_by_hash:
                scorer.counters.add(RunCounter.PAIRS_DROPPED, detail=PairDropReason.DUPLICATES.value)
                continue
            pairs_by_hash[pair_hash] = pair
    scorer.counters.add(RunCounter.PAIRS, len(pairs_by_hash))
    pairs = list(pairs_by_hash.values())
    _add_tools_column(pairs)
    return pairs


def _add_tools_column(pairs: Sequence[PreferencePair]) -> None:
    """Give every pair the column if any has tools, because `datasets` infers columns from the first rows."""
    tools_by_pair = [split_tools(pair["prompt"])[1] for pair in pairs]
    if any(tools_by_pair):
        for pair, tools in zip(pairs, tools_by_pair, strict=True):
            pair["tools"] = json.dumps(tools, ensure_ascii=False) if tools else None


def select_best_and_worst(
    rewards: Sequence[float | None], min_margin: float
) -> tuple[int, int] | PairDropReason:
    """Select the completions with the highest and the lowest reward.

    Args:
        rewards: The rewards of distinct completions. None, a failed judgment, is never selected.
        min_margin: The minimum difference between the two rewards.

    Returns:
        The indices of the chosen and the rejected completion, or the reason why there is no pair.
    """
    if len(rewards) < 2:
        return PairDropReason.DUPLICATES
    reward_by_index = {index: reward for index, reward in enumerate(rewards) if reward is not None}
    if len(reward_by_index) < 2:
        return PairDropReason.FAILED_JUDGMENTS
    best_index = max(reward_by_index, key=lambda index: reward_by_index[index])
    worst_index = min(reward_by_index, key=lambda index: reward_by_index[index])
    if reward_by_index[best_index] == reward_by_index[worst_index]:
        return PairDropReason.TIE
    if reward_by_index[best_index] - reward_by_index[worst_index] >= min_margin:
        return best_index, worst_index
    return PairDropReason.SMALL_MARGIN


def _select_pair(
    candidates: CandidateSet, min_margin: float, source: str, provenance: Provenance
) -> PreferencePair | PairDropReason:
    rewards = candidates.rewards
    if rewards is None:
        selection = (0, 1) if len(candidates.completions) == 2 else PairDropReason.DUPLICATES
    else:
        selection = select_best_and_worst(rewards, min_margin)
    if isinstance(selection, PairDropReason):
        return selection

    chosen_index, rejected_index = selection
    chosen = candidates.completions[chosen_index]
    rejected = candidates.completions[rejected_index]
    query = candidates.task.query
    source_users = provenance.get_sources(query.user_id, query.prompt)
    for completion in (chosen, rejected):
        source_users += candidates.source_users_by_text.get(completion.text, ())
    pair = PreferencePair(
        user_id=query.user_id,
        prompt=candidates.task.chat,
        chosen=parse_completion(chosen.text),
        chosen_reward=None if rewards is None else rewards[chosen_index],
        chosen_finished=chosen.finished,
        rejected=parse_completion(rejected.text),
        rejected_reward=None if rewards is None else rewards[rejected_index],
        rejected_finished=rejected.finished,
        source=source,
        source_users=sort_user_ids(source_users),
    )
    if chosen.token_ids is not None:
        pair["chosen_token_ids"] = chosen.token_ids
    if rejected.token_ids is not None:
        pair["rejected_token_ids"] = rejected.token_ids
    return pair


def _build_sampled_candidates(
    groups: Sequence[Sequence[Task]], scorer: Scorer, sampler: Sampler, options: PairArguments
) -> list[CandidateSet]:
    """Score, for each task, the distinct completions that were sampled for its whole group."""
    tasks = list(chain.from_iterable(groups))
    samples_by_task = iter(
        sampler.generate_candidates(tasks, scorer.history, options.num_samples, options.guided_share)
    )
    unscored_sets = []
    for group in groups:
        samples = []
        source_users_by_text: dict[str, set[str | None]] = defaultdict(set)
        for task in group:
            source_users = scorer.resources.provenance.get_sources(task.query.user_id, task.query.prompt)
            for sample in next(samples_by_task):
                samples.append(sample)
                source_users_by_text[sample.text].update(source_users)
        samples_by_text = {sample.text.strip(): sample for sample in samples}
        pool = list(samples_by_text.values())
        scorer.counters.add(RunCounter.COMPLETIONS_DUPLICATED, len(samples) - len(pool))
        unscored_sets += [CandidateSet(task, pool, None, source_users_by_text) for task in group]

    task_completions = []
    for candidates in unscored_sets:
        task_completions += [(candidates.task, completion) for completion in candidates.completions]
    rewards = iter(scorer.score(task_completions))
    return [
        replace(candidates, rewards=list(islice(rewards, len(candidates.completions))))
        for candidates in unscored_sets
    ]


def _build_refined_candidates(
    tasks: Sequence[Task], scorer: Scorer, sampler: Sampler, options: PairArguments
) -> list[CandidateSet]:
    """Set each task's refined completion against its draft."""
    results = refine_drafts(tasks, sampler, scorer, options.rewrites, options.feedback)
    candidate_sets = []
    for task, result in zip(tasks, results, strict=True):
        draft = result["draft"]
        completions = [Generation(draft["response"], draft["finished"])]
        rewards = [draft["reward"]]
        if result["response"] != draft["response"]:
            completions.insert(0, Generation(result["response"], result["finished"]))
            rewards.insert(0, result["reward"])
        candidate_sets.append(CandidateSet(task, completions, rewards))
    return candidate_sets


def _build_voted_candidates(tasks: Sequence[Task], scorer: Scorer) -> list[CandidateSet]:
    """Use the votes on each task's prompt. The task's profile excludes them, so they do not leak."""
    tasks_by_query = {compute_hash(task.query.user_id, task.query.prompt): task for task in tasks}
    candidate_sets = []
    for preference in scorer.history.votes:
        task = tasks_by_query.get(compute_hash(preference.user_id, preference.prompt))
        if task is not None:
            distinct_texts = dict.fromkeys((preference.chosen, preference.rejected))
            completions = [Generation(text, finished=True) for text in distinct_texts]
            candidate_sets.append(CandidateSet(task, completions, rewards=None))
    return candidate_sets
