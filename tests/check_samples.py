"""Checks files from `zrl generate` against transformers' logits processors and log-probs.

The settings are those that tests/cli/agreement/generation.rs gives for a greedy file and for a filtered one.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

path, greedy, filtered = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).requires_grad_(False)
tokenizer = AutoTokenizer.from_pretrained(path)
penalty = RepetitionPenaltyLogitsProcessor(1.5)
filters = [TemperatureLogitsWarper(0.7), TopKLogitsWarper(9), TopPLogitsWarper(0.9), MinPLogitsWarper(0.2)]


def ranks_of_tokens(file, processors):
    """Yields, for each sampled token, its rank by probability and the number of tokens that were allowed."""
    for line in map(json.loads, Path(file).read_text().splitlines()):
        chat = [{"role": "user", "content": line["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        tokens = torch.tensor([prompt + line["completion_ids"]])
        logits = model(tokens).logits
        logprob = 0.0
        for end in range(len(prompt), tokens.size(1)):
            token = tokens[0, end]
            logprob += logits[0, end - 1].log_softmax(0)[token].item()
            scores = LogitsProcessorList(processors)(tokens[:, :end], logits[:, end - 1].clone())[0]
            yield (scores > scores[token]).sum().item(), scores.isfinite().sum().item()
        assert abs(logprob - line["logprob"]) < 1e-3, (logprob, line)


assert {rank for rank, _ in ranks_of_tokens(greedy, [penalty])} == {0}
ranks = list(ranks_of_tokens(filtered, [penalty, *filters]))
assert all(rank < allowed for rank, allowed in ranks), ranks
# The last token that the filters allow is sampled too, so they are no stricter than transformers'.
assert sum(0 < rank == allowed - 1 for rank, allowed in ranks) > len(ranks) / 50, ranks
