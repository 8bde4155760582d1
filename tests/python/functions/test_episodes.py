"""GRPO with tools and environments."""

import asyncio
import itertools
import json
import threading
import time
from pathlib import Path
from typing import Literal

import pytest
from shop import PRICES, ROWS, price
from support import (
    PATIENCE,
    assert_same_metrics,
    column,
    command,
    distance,
    lines,
    recipe,
    saved_steps,
    trl_arguments,
    user,
    write,
    write_lines,
    write_recipe,
)
from vllm_stand_in import StandIn

import zrl
from zrl import tool_schema


def shopping(model, **sections):
    """min_p keeps the model to the turns that it was taught."""
    generation = {"max_tokens": 400, "min_p": 0.25, **sections.pop("generation", {})}
    return recipe(model={"path": model}, generation=generation, optimizer={"lr": 1e-4}, **sections)


def agrees(completions, **_):
    return [float(turns[-1]["content"] == "Yes.") - 0.1 * len(turns) for turns in completions]


def own_turns(sample):
    """Returns the runs of tokens that the model wrote."""
    runs = itertools.groupby(
        zip(sample["tool_mask"], sample["completion_ids"], strict=True), lambda pair: pair[0]
    )
    return [[token for _, token in run] for is_own, run in runs if is_own]


def test_a_server_samples_the_turns_of_episodes(shopper):
    with StandIn(shopper, masks=True) as server:
        settings = shopping(
            shopper, generation={"server": server.url}, train={"max_steps": 2, "batch_size": 2}
        )
        run = zrl.train("grpo", settings, ranks=2, data=ROWS, rewards=agrees, tools=[price])
    assert {len(own_turns(sample)) for sample in lines("run/samples.jsonl")} == {2, 3}
    assert max(column(run.metrics, "sampling/sampling_logp_difference/max")) < 1e-3


def test_trl_makes_the_same_episodes_masks_and_updates_from_the_sampled_turns(shopper):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    # TRL's loss without vLLM takes no account of min_p.
    settings = shopping(shopper, grpo={"sampler_correction": "none"})
    run = zrl.train("grpo", settings, ranks=2, data=ROWS, rewards=agrees, tools=[price])
    samples = lines("run/samples.jsonl")
    assert {len(own_turns(sample)) for sample in samples} == {2, 3}
    # The trainer's log-probs are those of the sampler, so it has scored the very tokens that were sampled.
    assert max(column(run.metrics, "sampling/sampling_logp_difference/max")) < 1e-3
    made = []

    class Replaying(GRPOTrainer):
        """Gets only the model's turns from zrl. It runs the tools, and masks their output, by itself."""

        def _generate(self, *arguments, **keywords):
            first = 16 * self.state.global_step
            self.turns = [own_turns(sample) for sample in samples[first : first + 16]]
            return super()._generate(*arguments, **keywords)

        def _generate_single_turn(self, prompt_ids, *_, **__):
            unfinished = [turns for turns in self.turns if turns]
            assert len(unfinished) == len(prompt_ids)
            return [turns.pop(0) for turns in unfinished], None, None

        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            for ids, is_real, is_own in zip(
                batch["completion_ids"], batch["completion_mask"].bool(), batch["tool_mask"], strict=True
            ):
                made.append((ids[is_real].tolist(), is_own[is_real].tolist()))
            return batch

    sizes = {"per_device_train_batch_size": 16, "num_generations": 4, "max_completion_length": 400}
    config = GRPOConfig(**trl_arguments(**sizes, learning_rate=1e-4, shuffle_dataset=False))
    trainer = Replaying(shopper, agrees, args=config, train_dataset=Dataset.from_list(ROWS), tools=[price])
    trainer.train()

    assert made == [(sample["completion_ids"], sample["tool_mask"]) for sample in samples]
    of_episodes = ["completions/mean_length", "tools/call_frequency", "tools/failure_frequency"]
    assert_same_metrics(run, trainer, ["reward", "loss", "grad_norm", *of_episodes], rel=2e-3, abs=1e-5)
    assert distance(run.model, trainer.model) < 5e-6 < 1e-4 < distance(run.model, shopper)


def test_sampled_tokens_are_trained_as_they_are_and_a_malformed_call_gets_a_message(shopper):
    from transformers import AutoTokenizer

    trained = []

    def loss(batch):
        import torch

        trained.extend(len(tokens) for tokens in batch.logprobs)
        return torch.stack([tokens.mean() for tokens in batch.logprobs])

    settings = shopping(
        shopper, generation={"min_p": 0.0, "temperature": 1.6}, train={"max_steps": 1}, grpo={"samples": 16}
    )
    run = zrl.train("grpo", settings, data=ROWS, rewards=agrees, tools=[price], loss=loss)
    samples = lines("run/samples.jsonl")
    assert sorted(trained) == sorted(sum(sample["tool_mask"]) for sample in samples)
    assert run.metrics[0]["sampling/sampling_logp_difference/max"] < 1e-3

    # Some turns that a tool has answered are not the tokens that their own text would give.
    tokenizer = AutoTokenizer.from_pretrained(shopper)
    answered = [turn for sample in samples for turn in own_turns(sample)[:-1]]
    assert any(
        tokenizer.encode(tokenizer.decode(turn), add_special_tokens=False) != turn for turn in answered
    )
    results = [turn["content"] for sample in samples for turn in sample["messages"] if turn["role"] == "tool"]
    assert any("The tool call is malformed" in text for text in results)


ENVIRONMENT = '''
    import os, random, signal, time

    class Shop:
        def reset(self, number, **row):
            self.bought = []
            self.number = number

        def price(self, item: str) -> str:
            """Looks up.

            Args:
                item: A name.
            """
            time.sleep(random.random() / 50)
            self.bought.append(item)
            return {"tea": "3", "jam": "5 a jar"}[item]

        def get_reward(self):
            return len(self.bought) + self.number

    def bought_tea(environments, completions, trainer_state, **kwargs):
        if trainer_state.global_step == int(os.environ.get("STOP_AT", -1)):
            os.kill(os.getppid(), signal.SIGTERM)
        for shop, turns in zip(environments, completions, strict=True):
            calls = [call["function"] for turn in turns for call in turn.get("tool_calls", [])]
            assert shop.bought == [call["arguments"]["item"] for call in calls]
        return [float("tea" in shop.bought) for shop in environments]
'''


@pytest.mark.parametrize("lag", [0, 1])
def test_a_resumed_run_with_an_environment_equals_an_unbroken_one(shopper, lag):
    write("env.py", ENVIRONMENT)
    write_lines("rows.jsonl", ROWS)
    grpo = {"environment": "env.py:Shop", "rewards": [{"kind": "python", "function": "env.py:bought_tea"}]}
    grpo["max_staleness"] = lag
    write_recipe(
        "recipe.toml",
        shopping(
            shopper, data={"train": "rows.jsonl", "eval": "rows.jsonl"}, grpo=grpo, train={"max_steps": 4}
        ),
    )
    command("grpo", "recipe.toml", "--ranks=2", "--set=output.dir=unbroken")
    command("grpo", "recipe.toml", "--ranks=2", status=75, STOP_AT="1")
    assert saved_steps() == [2]
    command("grpo", "recipe.toml", "--ranks=2")

    samples = lines("run/samples.jsonl")
    assert samples == lines("unbroken/samples.jsonl")
    assert (
        column(lines("run/metrics.jsonl"), "eval_reward")
        == column(lines("unbroken/metrics.jsonl"), "eval_reward")
        != []
    )
    assert distance("run/model", "unbroken/model") == 0 < distance("run/model", shopper)
    assert all(line["rewards"]["Shop"] == len(own_turns(line)) - 1 + line["row"] for line in samples)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_slow_tool_holds_up_only_its_own_episode(shopper, is_async):
    """The first call ends only after another episode has sampled a second turn, and made a second call."""
    went_on = threading.Event()
    tickets = itertools.count()

    class Shop:
        def reset(self, **row):
            self.calls = 0

        def _enter(self):
            self.calls += 1
            if self.calls == 2:
                went_on.set()
            return next(tickets) == 0

    class Plain(Shop):
        def price(self, item: str) -> str:
            if self._enter():
                went_on.wait()
            return PRICES[item]

    class Async(Shop):
        async def price(self, item: str) -> str:
            if self._enter():
                await asyncio.to_thread(went_on.wait)
            return PRICES[item]

    Plain.price.__doc__ = Async.price.__doc__ = price.__doc__
    settings = shopping(
        shopper, train={"max_steps": 1}, generation={"batch_size": 3}, grpo={"timeout": "30s"}
    )
    zrl.train("grpo", settings, data=ROWS, rewards=agrees, environment=Async if is_async else Plain)
    assert went_on.is_set() and "took more than" not in Path("run/samples.jsonl").read_text()


def test_a_slow_reset_holds_up_only_its_own_episode(shopper):
    """The first row's environments are ready only after another episode has called a tool."""
    was_called = threading.Event()

    class Shop:
        def reset(self, number, **row):
            assert number > 0 or was_called.wait(PATIENCE)

        def price(self, item: str) -> str:
            was_called.set()
            return PRICES[item]

    Shop.price.__doc__ = price.__doc__
    settings = shopping(shopper, train={"max_steps": 1})
    zrl.train("grpo", settings, data=ROWS, rewards=agrees, environment=Shop)
    early = lines("run/samples.jsonl")
    zrl.train("grpo", settings, data=ROWS, rewards=agrees, environment=Shop, overwrite=True)
    assert early == lines("run/samples.jsonl")


def test_with_a_lag_the_next_steps_tools_run_during_a_steps_passes(shopper):
    """The tools of step 2 answer only once step 1's loss is being computed, which in turn waits for them."""
    import torch

    is_second_step, has_loss_begun, has_answered = (threading.Event() for _ in range(3))

    def reward(completions, **_):
        is_second_step.set()
        return agrees(completions)

    def slow_price(item: str) -> str:
        if is_second_step.is_set():
            assert has_loss_begun.wait(PATIENCE)
            has_answered.set()
        return PRICES[item]

    def loss(batch):
        has_loss_begun.set()
        assert has_answered.wait(PATIENCE)
        return torch.stack([tokens.mean() for tokens in batch.logprobs])

    slow_price.__name__, slow_price.__doc__ = price.__name__, price.__doc__
    settings = shopping(shopper, train={"max_steps": 2}, grpo={"max_staleness": 1})
    run = zrl.train("grpo", settings, data=ROWS, rewards=reward, tools=[slow_price], loss=loss)
    assert len(run.metrics) == 2 and "AssertionError" not in Path("run/samples.jsonl").read_text()


def test_turns_tokens_and_time_have_limits(shopper, capsys):
    def samples_with(tool=price, **sections):
        settings = shopping(shopper, train={"max_steps": 1}, **sections)
        zrl.train("grpo", settings, data=ROWS, rewards=agrees, tools=tool, overwrite=True)
        return lines("run/samples.jsonl")

    free = samples_with()
    assert capsys.readouterr().err.count("KeyError: 'ice'") == 1
    thoughtful = {"role": "assistant", "content": "No, thanks.", "reasoning_content": "Dear."}
    assert any(sample["messages"][-1] == thoughtful for sample in free)
    for whole, limited in zip(free, samples_with(grpo={"max_turns": 2}), strict=True):
        assert own_turns(limited) == own_turns(whole)[:2]

    limit = max(len(sample["completion_ids"]) for sample in free if len(own_turns(sample)) == 2) - 2
    short = samples_with(generation={"max_tokens": limit})
    for whole, limited in zip(free, short, strict=True):
        ids = limited["completion_ids"]
        assert (
            ids == whole["completion_ids"][: len(ids)] and len(ids) <= limit and limited["tool_mask"][-1] == 1
        )
    assert {sample["finished"] for sample in short} == {True, False}

    on_main_thread = []

    def slow(item: str) -> str:
        on_main_thread.append(threading.current_thread() is threading.main_thread())
        time.sleep(PATIENCE if item == "jam" else 0)
        return PRICES[item]

    slow.__name__, slow.__doc__ = "price", price.__doc__
    for is_parallel in (True, False):
        on_main_thread.clear()
        limited = samples_with(slow, grpo={"timeout": "1s", "parallel_tools": is_parallel})
        assert set(on_main_thread) == {not is_parallel}
        for whole, timed in zip(free, limited, strict=True):
            was_slow = whole["messages"][1]["content"] == PRICES["jam"]
            assert ("took more than 1 seconds" in timed["messages"][1]["content"]) == was_slow


def test_each_row_chooses_its_environment_whose_observation_ends_the_prompt():
    class Counter:
        def __init__(self, word):
            self.word = word

        async def reset(self, number, **row):
            return f" {self.word} {number}"

        def get_reward(self):
            return len(self.word)

    rows = [{**row, "environment": ["up", "down"][row["number"] % 2]} for row in ROWS]
    environments = {"up": lambda: Counter("up"), "down": lambda: Counter("down")}
    zrl.train("grpo", recipe(train={"max_steps": 2}), ranks=2, data=rows, environment=environments)
    for line in lines("run/samples.jsonl"):
        word = rows[line["row"]]["environment"]
        assert (line["prompt"], line["reward"]) == (
            user(f"Order {line['row']}. {word} {line['row']}"),
            len(word),
        )


def test_mistakes_in_the_set_up_are_explained():
    class Unrewarded:
        def reset(self, **row):
            raise OSError("no such shop")

    write("silent.jinja", "{% for message in messages %}{{ message.content }}<|im_end|>{% endfor %}")
    for settings, arguments, message in [
        (recipe(data={"template": "silent.jinja"}), {"tools": price, "rewards": agrees}, "prints tool calls"),
        (
            recipe(),
            {"tools": [price, lambda: 1, lambda: 2], "rewards": agrees},
            "two tools are called `<lambda>`",
        ),
        (recipe(), {"environment": object, "rewards": agrees}, "needs a method `reset"),
        (recipe(), {"environment": Unrewarded}, "no method `get_reward`"),
        (
            recipe(),
            {"environment": Unrewarded, "rewards": agrees},
            "(?s)reset failed.*in reset.*no such shop",
        ),
    ]:
        with pytest.raises(zrl.Error, match=message):
            zrl.train("grpo", settings, data=ROWS, **arguments, overwrite=True)


def test_a_tools_schema_is_that_of_transformers():
    from transformers.utils import get_json_schema

    def search(
        query: str,
        limit: int | None = None,
        order: Literal["new", "old"] = "new",
        unit: str = "m",
        scores: list[float] = (),
        span: tuple[int, str] = (0, ""),
        counts: dict[str, int] | None = None,
        either: int | str = 0,
        exact: bool = False,
    ) -> list[str]:
        """Searches the archive.

        It may take a while.

        Args:
            query: The words,
                in any order.
            limit: The most results.
            order: The order.
            unit: The unit (choices: ["m", "km"])
            scores: The scores.
            span: A span.
            counts: The counts.
            either: One of two.
            exact: Whether to match case.

        Returns:
            The titles.
        """

    def now():
        """Tells the time."""

    for function in (search, now, price):
        assert json.dumps(tool_schema(function)) == json.dumps(get_json_schema(function))


@pytest.mark.parametrize("rows", [None, [{"level": 1}] * 4, [{"prompt": user("")}] * 4])
def test_an_environment_may_supply_the_whole_prompt(rows):
    class Riddle:
        def reset(self):
            return "Guess."

        def get_reward(self):
            return 1.0

    run = zrl.train("grpo", recipe(train={"max_steps": 2}), ranks=2, data=rows, environment=Riddle)
    assert column(run.metrics, "examples") == [4, 4]
    assert column(lines("run/samples.jsonl"), "prompt") == [user("Guess.")] * 32


@pytest.mark.parametrize("raising", [["1"], ["0", "1"]])
def test_a_tools_exception_on_any_rank_is_shown_once(shopper, raising):
    write_lines("rows.jsonl", ROWS)
    write(
        "shop.py",
        f'''
        import os

        def price(item: str) -> str:
            """Looks up.

            Args:
                item: A name.
            """
            if os.environ["ZRL_RANK"] in {raising} and item == "tea":
                raise RuntimeError("the till is shut")
            return "3"
        ''',
    )
    grpo = {"tools": ["shop:price"], "max_turns": 2, "rewards": [{"kind": "regex", "pattern": "Yes"}]}
    write_recipe(
        "recipe.toml", shopping(shopper, data={"train": "rows.jsonl"}, train={"max_steps": 2}, grpo=grpo)
    )
    assert command("grpo", "recipe.toml", "--ranks", 2).stderr.count("RuntimeError: the till is shut") == 1


def test_episodes_of_over_eight_mebibytes_pass_between_ranks(shopper):
    # The template prints no field of a message but its role and its content.
    rows = [{"prompt": [{**row["prompt"][0], "note": "x" * 1_200_000}]} for row in ROWS]
    settings = shopping(shopper, train={"max_steps": 1})
    run = zrl.train("grpo", settings, ranks=2, data=rows, rewards=agrees, tools=[price])
    assert Path("run/samples.jsonl").stat().st_size > 16 << 20
    assert len(column(run.metrics, "loss")) == 1


def test_a_result_that_does_not_fit_truncates_its_episode(shopper):
    def flood(item: str) -> str:
        return "tea " * 8_000_000

    flood.__name__, flood.__doc__ = "price", price.__doc__
    run = zrl.train("grpo", shopping(shopper, train={"max_steps": 1}), data=ROWS, rewards=agrees, tools=flood)
    assert column(run.metrics, "completions/clipped_ratio") == [1]
    assert not any(column(lines("run/samples.jsonl"), "finished"))


def test_a_run_whose_tool_always_fails_exports_no_model(shopper):
    def broken(item: str) -> str:
        raise OSError("no connection")

    broken.__name__, broken.__doc__ = "price", price.__doc__
    settings = shopping(shopper, train={"max_steps": 10, "batch_size": 1}, grpo={"max_turns": 2})
    with pytest.raises(zrl.Error, match="tool calls have failed"):
        zrl.train("grpo", settings, data=ROWS, rewards=agrees, tools=broken)
    assert saved_steps() == [10] and not Path("run/model").exists()


def test_a_prompt_that_must_be_cut_keeps_its_tools_or_is_refused(shopper):
    rows = [{"prompt": user("Order " + "#" * 400)}]

    def train(max_length):
        settings = shopping(shopper, train={"max_steps": 1}, data={"max_length": max_length})
        zrl.train("grpo", settings, data=rows, rewards=agrees, tools=price, overwrite=True)
        return lines("run/samples.jsonl")[0]["prompt"][0]["content"]

    assert train("auto") == rows[0]["prompt"][0]["content"]
    assert " [...] " in train(1200)
    with pytest.raises(zrl.Error, match="without losing its system prompt or its tools"):
        train(600)


def test_a_template_that_prints_no_tools_is_refused():
    import trl

    template = Path(trl.__file__).parent / "chat_templates/deepseekv3_v2.jinja"
    with pytest.raises(zrl.InputError, match="does not print the tool `price`"):
        zrl.train("grpo", recipe(data={"template": template}), data=ROWS, rewards=agrees, tools=price)
