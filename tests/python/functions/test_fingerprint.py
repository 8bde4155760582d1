"""The digest by which a changed function makes another run."""

import functools
import itertools
import os
import re
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support import PATIENCE, calling, write

from zrl._host.calls import Host
from zrl._host.fingerprint.digest import Fingerprints

SCRIPT = '''
    import argparse, dataclasses, enum, functools, itertools, logging, re, threading
    import settings

    SCALE = 2
    UNUSED = 1
    API_KEY = "first"
    WORDS = {"tea", "jam", "ice", "oat"}
    PRICES = {word: len(word) for word in WORDS}
    PATTERN = re.compile("a+")
    LOCK = threading.Lock()
    LOG = logging.getLogger(__name__)
    args = argparse.Namespace(beta=0.1, ranks=2)

    class Mode(enum.Enum):
        STRICT = 1
        LOOSE = 2

    @dataclasses.dataclass
    class Limits:
        most: int = 5
        marker: object = dataclasses.field(default_factory=object)

    class Base:
        def bonus(self):
            return 0.25

    class Judge(Base):
        __slots__ = ("limits", "mode")

        def __init__(self, limits):
            self.limits = limits
            self.mode = Mode.STRICT

        @property
        def most(self):
            return self.limits.most + 0

        def __call__(self, text):
            return min(len(text), self.most) + super().bonus()

    @functools.lru_cache
    def helper(text, depth=0):
        # This comment says nothing.
        return helper(text[1:], depth + 1) if text else depth * SCALE

    def make(offset, judge):
        def reward(completions, power=1, *, weight, floor=0.5):
            """Counts letters."""
            import late
            with LOCK:
                LOG.debug("%s %s", __file__, API_KEY)
            known = [text in {"a", "b", "c", "d"} or text in WORDS for text in completions]
            values = [helper(text) + judge(text) + PRICES.get(text, 0) for text in completions]
            found = [bool(PATTERN.search(text)) for text in completions]
            extra = offset + args.beta + settings.BONUS + late.EXTRA + first(0) + sum(known) + sum(found)
            return [max(floor, weight * value**power + extra) for value in values]
        return reward

    first, second = lambda x: x + 1, lambda x: x + 2
    function = functools.partial(make(7, Judge(Limits(most=9))), weight=3)
'''
FILES = {"script.py": SCRIPT, "settings.py": "BONUS = 11\nOTHER = 12", "late.py": "EXTRA = 13"}


def digest(function):
    return Fingerprints().of(function)


def digest_of_files(folder, monkeypatch, old="", new=""):
    Path(folder).mkdir()
    assert sum(old in source for source in FILES.values()) == 1 or not old
    for name, source in FILES.items():
        write(f"{folder}/{name}", textwrap.dedent(source).replace(old, new))
    monkeypatch.syspath_prepend(Path(folder).absolute())
    try:
        return digest(runpy.run_path(str(Path(folder, "script.py").absolute()))["function"])
    finally:
        del sys.modules["settings"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("weight * value", "weight + value"),
        ("weight=3", "weight=4"),
        ("weight=3", "weight=3.0"),
        ("power=1", "power=2"),
        ("floor=0.5", "floor=0.6"),
        ("make(7", "make(8"),
        ("SCALE = 2", "SCALE = 3"),
        ('"oat"', '"rye"'),
        ("word: len(word)", "word: -len(word)"),
        ('"a+"', '"b+"'),
        ("beta=0.1", "beta=0.2"),
        ("depth + 1", "depth + 2"),
        ("most=9", "most=8"),
        ("= Mode.STRICT", "= Mode.LOOSE"),
        ("most + 0", "most + 1"),
        ("return 0.25", "return 0.5"),
        ("x + 1", "x + 3"),
        ("BONUS = 11", "BONUS = 0"),
        ("EXTRA = 13", "EXTRA = 0"),
        ("Counts letters", "Counts words"),
    ],
)
def test_an_edit_that_can_change_the_result_changes_the_digest(old, new, monkeypatch):
    assert digest_of_files("one", monkeypatch) != digest_of_files("other", monkeypatch, old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("SCALE = 2", "\n\n\nSCALE = 2"),
        ("says nothing.", "says\n        # no more."),
        ("max(floor, weight", "max(\n(floor),\nweight"),
        ("lambda x: x + 1, lambda x: x + 2", "(lambda x: x + 1,\nlambda x: x + 2)"),
        ("x + 2", "x + 3"),
        ("UNUSED = 1", "UNUSED = 2"),
        ("ranks=2", "ranks=8"),
        ("OTHER = 12", "OTHER = 0"),
        ('"first"', '"second"'),
    ],
)
def test_layout_paths_and_values_that_are_not_read_do_not_count(old, new, monkeypatch):
    assert digest_of_files("one", monkeypatch) == digest_of_files("other", monkeypatch, old, new)


@pytest.mark.parametrize("has_source", [True, False])
def test_processes_with_other_hash_seeds_agree(has_source):
    for name, source in FILES.items():
        write(name, source)
    ending = "\nfrom zrl._host.fingerprint.digest import Fingerprints\nprint(Fingerprints().of(function))"
    program = textwrap.dedent(SCRIPT) + ending
    write("script.py", program)
    arguments = [sys.executable, "script.py"] if has_source else [sys.executable, "-c", program]
    digests = {
        subprocess.check_output(arguments, env={**os.environ, "PYTHONHASHSEED": seed}, timeout=PATIENCE)
        for seed in ("1", "2")
    }
    assert len(digests) == 1 and re.fullmatch(b"[0-9a-f]{32}\n", digests.pop())


def test_a_stored_digest_holds_under_every_version_of_python_and_of_zrl(monkeypatch):
    """If this value changes, no stopped run with a function resumes after an upgrade."""
    assert digest_of_files("one", monkeypatch) == "6302fe8c81a4b913447c029526d4fc13"


def test_the_code_that_runs_counts_and_not_a_file_that_has_been_edited_since():
    write("reward.py", "def reward(): return 1")
    old = runpy.run_path("reward.py")["reward"]
    write("reward.py", "def reward(): return 22")
    assert digest(old) != digest(runpy.run_path("reward.py")["reward"])


def test_a_librarys_reward_counts_by_its_settings():
    from trl.rewards import get_repetition_penalty_reward, think_format_reward

    two, again, three = (digest(get_repetition_penalty_reward(ngram_size=size)) for size in (2, 2, 3))
    assert two == again and len({two, three, digest(think_format_reward)}) == 3


def using(*values):
    return lambda: values


def test_a_captured_model_or_tensor_counts_by_its_weights():
    import numpy
    import torch

    def model(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.TransformerEncoderLayer(8, 2, 16))

    assert digest(using(model(0))) == digest(using(model(0).eval())) != digest(using(model(1)))
    for array in (torch.tensor, numpy.array):
        assert digest(using(array([1.0, 2.0]))) != digest(using(array([1.0, 3.0])))


def test_huge_cyclic_and_hostile_values_end_and_hide_no_setting_beside_them():
    import torch

    class Hostile:
        def __getattribute__(self, name):
            raise RuntimeError(name)

    cycle = []
    cycle.append(cycle)
    # Reading all of any of these would take years, or overflow the stack.
    wide = functools.reduce(lambda inner, _: [inner] * 100, range(20), [])
    deep = functools.reduce(lambda inner, _: [inner], range(5000), [])
    tensors = [torch.zeros(1).expand(10**7, 10**7), torch.zeros(3, device="meta")]
    others = [cycle, wide, deep, tensors, Hostile(), itertools.count(), 10**9000, "\ud800"]
    one, other = (digest(using({"data": others, "options": {"beta": beta}})) for beta in (1, 2))
    assert one != other


def run_with(function, calls=1):
    fingerprints = Fingerprints()
    found = fingerprints.of(function)
    for _ in range(calls):
        function()
    fingerprints.close()
    return found


def test_what_a_run_accumulates_is_no_change_but_what_the_user_sets_between_runs_is():
    source = """
        import functools

        CALLS = 0
        CONFIG = {"beta": 1}
        MEMO = {}
        MODEL = None

        class Counter:
            def __call__(self):
                self.seen = getattr(self, "seen", 0) + 1

        def make(counter):
            seen = []

            def reward(scale):
                global CALLS, MODEL
                CALLS += 1
                MODEL = MODEL or ["loaded"]
                MEMO[CALLS] = CONFIG["beta"] * scale
                seen.append(counter())

            return reward

        reward = make(Counter())
    """

    def fresh_process():
        names = {"__name__": "__main__"}
        exec(textwrap.dedent(source), names)
        return names

    def run(names, scale):
        return run_with(functools.partial(names["reward"], scale=scale), calls=2)

    names = fresh_process()
    first = run(names, 1)
    assert first == run(names, 1) == run(names, 1)
    assert first != run(names, 2) == run(fresh_process(), 2)
    names["CONFIG"]["beta"] = 5
    changed = run(names, 1)
    names["CALLS"] = 100
    assert len({first, changed, run(names, 1)}) == 3


def test_an_object_can_state_its_own_fingerprint():
    def stamped(started, version):
        function = using(started)
        function.zrl_fingerprint = version
        return digest(function)

    assert stamped(1.5, "v1") == stamped(2.5, "v1") != stamped(1.5, "v2")


def test_a_rank_gets_the_digests_from_before_the_functions_ran_in_the_order_it_asks():
    seen = []
    functions = [lambda: seen.append(1), {"shop": dict}]
    expected = [digest(function) for function in reversed(functions)]
    host = Host()
    names = [host.functions.add(function) for function in functions]
    with calling(host) as call:
        call("load", functions=names)
        functions[0]()
        assert call("fingerprint", functions=names[::-1])["result"] == expected
