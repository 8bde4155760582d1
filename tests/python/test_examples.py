"""The Python code of the manual and of examples/, with the tiny model in place of SmolLM2."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import MODEL, PATIENCE, REPOSITORY, lines, processes_in, wait_until

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def python(*arguments):
    ended = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=2 * PATIENCE)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


@pytest.mark.parametrize(("page", "runs"), [("README.md", 1), ("docs/python.md", 4)])
def test_a_pages_code_runs(page, runs):
    blocks = re.findall(r"```python\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)
    Path("page.py").write_text("\n".join(blocks).replace(SMOL, MODEL))
    python("page.py")
    assert len(list(Path("runs").glob("*/checkpoints"))) == runs


def test_the_notebook_goes_from_data_to_a_comparison(folder):
    import nbclient
    import nbformat

    source = (REPOSITORY / "examples/from_data_to_model.ipynb").read_text()
    notebook = nbformat.reads(source.replace(SMOL, MODEL), as_version=4)
    nbformat.validate(notebook)
    nbclient.execute(notebook, timeout=PATIENCE)

    shown = json.dumps([cell.get("outputs") for cell in notebook.cells])
    assert "training: 100%" in shown and re.search(r"rewards.brevity +-0\.\d+ +-0\.\d+", shown)
    assert Path("runs/notebook/model/adapter_model.safetensors").exists()
    wait_until(lambda: not processes_in(folder))


def test_the_example_with_a_tool_trains_and_compares():
    # A model with random weights never gets a sum right, so the health check would stop it.
    source = (REPOSITORY / "examples/tool_use.py").read_text()
    Path("example.py").write_text(
        source.replace('"eval_on_start": True', '"eval_on_start": True, "health_check": False')
    )
    assert "standard error of the difference" in python("example.py", MODEL, "tools")
    assert (
        "calculate" in Path("tools/grpo/run.json").read_text()
        and lines("tools/grpo/samples.jsonl")[0]["messages"]
    )


def test_the_example_of_online_dpo_trains_and_resumes():
    example = REPOSITORY / "examples/online_dpo.py"
    assert "step 2" in python(example, MODEL, "2") and python(example, MODEL, "3").startswith("step 3")
    assert [line["step"] for line in lines("runs/online-dpo/metrics.jsonl") if "reward" in line] == [1, 2, 3]
