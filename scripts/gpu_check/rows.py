"""Generates rows whose lengths spread like those of real preference data.

Rows of one length would hide what padding costs a peer, and what uneven packs cost zrl.
"""

import json
import random
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

# The deciles and the 95th and 99th percentiles of the tokens in 263 pairs of the Orca DPO data that fit in
# 1,024 tokens, with SmolLM2's tokenizer. The means are 178, 183 and 303.
PERCENTILES = (0, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99, 100)
PROMPT_TOKENS = (49, 66, 78, 87, 97, 109, 134, 184, 247, 455, 530, 666, 853)
CHOSEN_TOKENS = (1, 25, 58, 97, 131, 159, 200, 231, 276, 369, 442, 588, 694)
REJECTED_TOKENS = (29, 108, 161, 212, 235, 272, 320, 362, 421, 513, 617, 733, 863)
# In that data, long prompts have short completions, and the two completions of a pair are long together.
# These weights of one shared factor give its rank correlations of -0.4, -0.3 and 0.5.
FACTOR_WEIGHTS = (-0.53, 0.79, 0.62)
MAX_LENGTH = 1024


class Lengths(NamedTuple):
    """The tokens of a pair, without the token that ends each completion."""

    prompt: int
    chosen: int
    rejected: int

    def divided_by(self, divisor: int) -> "Lengths":
        return Lengths(*(max(1, tokens // divisor) for tokens in self))


def tokens_at(percentile: float, tokens: tuple[int, ...]) -> int:
    above = next(index for index, bound in enumerate(PERCENTILES) if bound > percentile)
    share = (percentile - PERCENTILES[above - 1]) / (PERCENTILES[above] - PERCENTILES[above - 1])
    return round(tokens[above - 1] + share * (tokens[above] - tokens[above - 1]))


def realistic_lengths(batch_size: int, steps: int) -> list[Lengths]:
    """Every batch covers the whole range of lengths, so that a few steps are enough to time."""
    draw = random.Random(0)
    lengths = []
    for _ in range(steps):
        factors = [draw.gauss(0, 1) for _ in range(batch_size)]
        columns = []
        for weight, tokens in zip(
            FACTOR_WEIGHTS, (PROMPT_TOKENS, CHOSEN_TOKENS, REJECTED_TOKENS), strict=True
        ):
            scores = [weight * factor + (1 - weight**2) ** 0.5 * draw.gauss(0, 1) for factor in factors]
            places = map(sorted(scores).index, scores)
            columns.append(
                [tokens_at(100 * (place + draw.random()) / batch_size, tokens) for place in places]
            )
        for prompt, chosen, rejected in zip(*columns, strict=True):
            # Neither side has to truncate a row, which each would do in its own way.
            room = MAX_LENGTH - prompt - 1
            lengths.append(Lengths(prompt, min(chosen, room), min(rejected, room)))
    return lengths


def long_lengths(tokens: int) -> Lengths:
    """Returns a pair whose sequences have this many tokens, three quarters of them in the prompt."""
    completion = tokens // 4 - 1
    return Lengths(tokens - completion - 1, completion, completion)


def write_rows(path: Path, command: str, lengths: list[Lengths], words: list[str]) -> Path:
    """Writes JSON Lines with the columns that a command of zrl and its trainer in TRL both read."""
    draw = random.Random(0)
    # Words follow Zipf's law as in real text, which decides how unevenly a random router loads its experts.
    frequencies = list(accumulate(1 / place for place in range(1, len(words) + 1)))

    def text(tokens: int) -> str:
        return " ".join(draw.choices(words, cum_weights=frequencies, k=tokens))

    with open(path, "w") as file:
        for prompt, chosen, rejected in lengths:
            row = {"prompt": text(prompt)}
            # A pair's completions differ from their first token on, so that a pack shares only the prompt.
            if command == "dpo":
                row["chosen"] = f" {words[0]} {text(chosen - 1)}".rstrip()
                row["rejected"] = f" {words[1]} {text(rejected - 1)}".rstrip()
            elif command == "sft":
                row["completion"] = f" {text(chosen)}"
            print(json.dumps(row), file=file)
    return path
