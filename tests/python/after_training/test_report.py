"""The parts of `zrl report` that set runs side by side."""

import html
import re

from support import MODEL, command, prompts, recipe, user

import zrl

MARKUP = "<script>alert(1)</script>"


def test_the_page_shows_recipes_rewards_warnings_samples_and_a_loops_metrics():
    rows = [{"prompt": user(MARKUP)}, *prompts()[:3]]
    rewards = [{"kind": "length", "target": 3, "name": "brevity"}, {"kind": "regex", "pattern": "e"}]
    for name, lr in [("slow", 1e-4), ("fast", 1e-2)]:
        settings = recipe(optimizer={"lr": lr}, output={"dir": name})
        zrl.train("grpo", settings, data=rows, eval_data=prompts()[2:6], rewards=rewards)
        answers = zrl.eval(name)["answers"]
    with zrl.Engine({"model": {"path": MODEL}, "output": {"dir": "loop"}}) as engine:
        engine.log({MARKUP: 1.5})

    page = command("report", "slow", "fast", "loop", "--output=-").stdout
    assert "<script" not in page
    sections = {part.split("<")[0]: html.unescape(part) for part in page.split("<h2>")}
    assert re.findall("<code>(.*?)</code>", sections["Where the recipes differ"]) == ["optimizer.lr"]
    assert {"Reward: brevity", "Reward: regex", "Entropy", MARKUP} <= set(
        re.findall("<figcaption>(.*?)</fig", sections["Metrics by step"])
    )
    assert "also trained on" in sections["Warnings"]
    assert MARKUP in sections["Latest samples"] and sections["Latest samples"].count("step 3, reward") == 8
    assert sections["Held-out answers"].count("<td>") == 4 * len(answers)
