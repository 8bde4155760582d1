"""Loads an export in transformers or PEFT, and prints what a user of it would see, as JSON.

The arguments are the folder and a file of rows from `zrl data --json`.
"""

import json
import sys
from pathlib import Path

import peft
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.oracle.numbers import token_logprobs  # noqa: E402

folder = Path(sys.argv[1])
is_adapter = (folder / "adapter_config.json").exists()
if is_adapter:
    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
else:
    transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False)
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
generation = transformers.GenerationConfig.from_pretrained(folder)

asked = [{"role": "user", "content": "What is the capital of Portugal?"}]
prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
prompt_length = prompt["input_ids"].shape[1]
generated = model.generate(**prompt, max_new_tokens=40, do_sample=False, eos_token_id=generation.eos_token_id)
rows = [json.loads(line) for line in Path(sys.argv[2]).read_text().splitlines()]
with torch.no_grad():
    logprobs = [token_logprobs(model, row["prompt_ids"], row["completion_ids"]).sum().item() for row in rows]
facts = {
    "prompt_ids": prompt["input_ids"][0].tolist(),
    "completion_ids": generated[0, prompt_length:].tolist(),
    "eos_token": tokenizer.eos_token,
    "logprobs": logprobs,
}
print(json.dumps(facts))
