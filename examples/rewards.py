"""Reward functions to start from. TRL's GRPOTrainer takes them as they are.

    --reward examples/rewards.py                      the function called reward
    --reward number examples/rewards.py:in_japanese   several rewards add up

A function gets one list for each of `prompts`, `completions`, `completion_ids` and the data's other columns. It returns
a number for each completion, or None where it does not apply. Only the differences between the replies to one prompt
count, and the model learns what the reward says and not what you meant, so read its replies.
"""

import re
from typing import Any

JAPANESE = re.compile("[\u3040-\u30ff\u4e00-\u9fff]")
TAGGED = re.compile(r"\s*<reasoning>.+</reasoning>\s*<answer>.+</answer>\s*", re.DOTALL)


def text_of(said: Any) -> str:
    """Where the prompts are conversations, a prompt or a completion is a list of messages."""
    return str(said if isinstance(said, str) else said[-1]["content"])


def reward(completions: list[Any], answer: list[Any], **columns: Any) -> list[float]:
    """1 for naming the answer, less 0.01 for each character, since a reply that names everything has it too."""
    return [
        bool(re.search(rf"(?<![a-z0-9]){re.escape(str(wanted).lower())}(?![a-z0-9])", text.lower())) - len(text) / 100
        for text, wanted in zip(map(text_of, completions), answer, strict=True)
    ]


def in_japanese(prompts: list[Any], completions: list[Any], **columns: Any) -> list[float | None]:
    """The share of a reply's letters that are Japanese. It applies only if the prompt is in Japanese."""

    def share(text: str) -> float:
        return len(JAPANESE.findall(text)) / max(1, sum(map(str.isalpha, text)))

    pairs = zip(map(text_of, prompts), map(text_of, completions), strict=True)
    return [share(reply) if JAPANESE.search(prompt) else None for prompt, reply in pairs]


def tagged(completions: list[Any], **columns: Any) -> list[float]:
    """Up to 1 for reasoning and answering in tags. Each tag earns a part, so that there is something to start from."""
    tags = "<reasoning>", "</reasoning>", "<answer>", "</answer>"
    return [
        0.5 * bool(TAGGED.fullmatch(text)) + 0.125 * sum(text.count(tag) == 1 for tag in tags)
        for text in map(text_of, completions)
    ]
