"""TRL's rollout worker is a process of its own, and imports this by name."""


def reward(completion_ids, **_):
    """The share of tokens from the lower half of the vocabulary."""
    return [sum(token < 180 for token in ids) / len(ids) for ids in completion_ids]
