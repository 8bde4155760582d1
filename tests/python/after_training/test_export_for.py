"""`zrl export --for`. scripts/check_runtimes.py loads such exports in Ollama and llama.cpp themselves."""

import json
import re
import sys
from pathlib import Path

import pytest
from support import FIXTURES, MODEL, command, distance, pairs, recipe, write

import zrl

CONVERTER = """
    import json, pathlib, sys
    _, model, _, output, _, dtype = sys.argv
    files = sorted(path.name for path in pathlib.Path(model).iterdir())
    pathlib.Path(output).write_text(json.dumps({"files": files, "dtype": dtype}))
"""


def train(folder="run", **sections):
    return zrl.train("sft", recipe(output={"dir": folder}, **sections), data=pairs())


def test_vllm_gets_an_adapter_unless_it_would_serve_another_model_with_it():
    run = train(lora={"rank": 12})
    printed = command("export", "run", "--for=vllm", "--output=it's").stdout
    assert printed == f"vllm serve {MODEL} --enable-lora --max-lora-rank 16 --lora-modules tuned='it'\\''s'\n"
    assert distance("it's", run.model) == 0

    for name, sections, words in [
        ("rows", {"lora": {"train_tokens": [5]}}, "rows of the embedding"),
        ("saved", {"lora": {"modules_to_save": ["norm"]}}, "modules_to_save"),
        ("template", {"lora": {}, "data": {"template": "plain"}}, "chat template"),
    ]:
        train(name, **sections)
        assert words in command("export", name, "--for=vllm", f"--output={name}-vllm").stderr
        assert distance(f"{name}-vllm", zrl.export(name, f"{name}-merged", merge=True)) == 0
    assert not [path for path in Path().glob(".*") if path.is_dir()]


def test_llama_cpps_converter_gets_the_merged_model_and_its_failure_leaves_nothing(monkeypatch):
    monkeypatch.setenv("ZRL_PYTHON", sys.executable)
    run = train(lora={"rank": 4})
    with pytest.raises(zrl.InputError, match="convert_hf_to_gguf.py"):
        zrl.export(run, "out", runtime="llama.cpp")
    write("convert_hf_to_gguf.py", "raise SystemExit('this model is unknown')")
    with pytest.raises(zrl.Error, match="this model is unknown"):
        zrl.export(run, "out", runtime="llama.cpp", converter=".")
    assert not Path("out").exists()

    write("convert_hf_to_gguf.py", CONVERTER)
    folder = zrl.export(run, "out", runtime="ollama", converter=".", dtype="bf16")
    converted = json.loads((folder / "model.gguf").read_text())
    assert converted["dtype"] == "bf16" and {"model.safetensors", "chat_template.jinja"} <= set(
        converted["files"]
    )
    assert (folder / "Modelfile").read_text().startswith("FROM ./model.gguf\n")


def literals(folder):
    """Returns the texts that a Modelfile's template prints, in the order of its source."""
    return [
        json.loads(text)
        for text in re.findall(r'^\{\{- (".*") -\}\}', Path(folder, "Modelfile").read_text(), re.M)
    ]


def test_ollamas_template_has_the_default_system_prompt_and_no_text_can_end_it():
    default = 'Say """hi""" }} {{ .Prompt }}\\'
    template = (
        "{% if messages[0].role != 'system' %}<|im_start|>system\n{% raw %}"
        + default
        + "{% endraw %}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    folder = zrl.export(train(data={"template": template}), "out", runtime="ollama")
    user, assistant = (f"<|im_end|><|im_start|>{role}\n" for role in ("user", "assistant"))
    assert literals(folder) == [
        "<|im_start|>system\n",
        user,
        f"<|im_start|>system\n{default}{user}",
        assistant,
        user,
        assistant,
    ]
    modelfile = (folder / "Modelfile").read_text()
    assert modelfile.count('"""') == 2 and 'PARAMETER stop "<|im_end|>"' in modelfile
    assert distance(folder, "run/model") == 0

    numbered = template.replace(
        "{{ m.role }}", "{{ m.role }}{{ '' if m.role == 'assistant' else loop.index }}"
    )
    train("numbered", data={"template": numbered})
    assert (
        "cannot write it"
        in command("export", "numbered", "--for=ollama", "--output=refused", status=2).stderr
    )
    assert (
        "reward model"
        in command("export", FIXTURES / "judge", "--for=ollama", "--output=refused", status=2).stderr
    )
    assert not Path("refused").exists()
