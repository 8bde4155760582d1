"""`make gpu-check`: its rows, its report, its children, and one workload on the simulated GPU."""

import json
import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest
from scripts.gpu_check import doctor, kernels, parity, peers, speed
from scripts.gpu_check.machine import Machine, describe_machine
from scripts.gpu_check.part import Part, PeerFailed
from scripts.gpu_check.report import Report
from scripts.gpu_check.rows import MAX_LENGTH, realistic_lengths
from scripts.gpu_check.workloads import LORA_8B
from support import PROGRAM, REPOSITORY, processes_in, wait_until

SIMULATED = str(PROGRAM.parents[1] / "sim/zrl")
GPU = {"name": "A GPU", "memory": 2**36, "peak_flops": 1e15}
RATES = {"matmul_flops": 7e14, "all_gather_bytes": None, "a_later_key": 5.0}


def fake_zrl(body):
    """Writes a program that has `doctor(ranks, **rates)` to print what zrl's doctor would."""
    Path("zrl").write_text(f"""#!{sys.executable}
import json, os, subprocess, sys, time
def doctor(ranks, **rates):
    section = dict(checks=[], per_second={RATES} | rates)
    precisions = dict(fp32=section, bf16=section)
    print(json.dumps(dict(passed=True, versions={{}}, gpus=[{GPU}], ranks=ranks, precisions=precisions)))
{body}
""")
    Path("zrl").chmod(0o755)
    return str(Path("zrl").resolve())


def new_part(machine, zrl="zrl", seconds=200):
    report = Report(Path("report"))
    report.set_machine(machine)
    return Part("part", zrl, report, time.monotonic() + seconds)


def machine_with(gpus):
    return Machine({"zrl": "1"}, [GPU] * gpus, rates={"fp32": RATES, "bf16": RATES})


def written():
    return json.loads(Path("report/report.json").read_text())


def test_rows_spread_like_real_pairs_in_every_batch():
    lengths = realistic_lengths(32, 8)
    prompts, chosen, rejected = zip(*lengths, strict=True)
    assert [statistics.mean(side) for side in (prompts, chosen, rejected)] == pytest.approx(
        [178, 183, 303], 0.05
    )
    assert [statistics.stdev(side) for side in (prompts, chosen, rejected)] == pytest.approx(
        [152, 135, 164], 0.1
    )
    assert max(pair.prompt + max(pair.chosen, pair.rejected) for pair in lengths) < MAX_LENGTH
    totals = [sum(map(sum, lengths[first : first + 32])) for first in range(0, len(lengths), 32)]
    assert max(totals) < 1.05 * min(totals)


def test_the_bundles_peers_are_those_that_the_tests_use():
    def pins(name):
        lines = (REPOSITORY / "requirements" / name).read_text().splitlines()
        return dict(line.split("==") for line in lines if "==" in line)

    bundled, tested = pins("peers.txt"), pins("test.txt")
    assert {"trl", "transformers"} <= bundled.keys() & tested.keys()
    assert bundled | {name: tested[name] for name in bundled if name in tested} == bundled


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_cut_leaves_a_report_and_no_process(folder, number):
    # zrl's ranks have the kernel end them with their launcher, so only SIGTERM has a second process to kill.
    rank = "subprocess.Popen(['sleep', '100'])" if number == signal.SIGTERM else "None"
    fake_zrl(f"doctor(1) if sys.argv[1] == 'doctor' else ({rank}, open('began', 'w'), time.sleep(100))")
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY), "TMPDIR": str(folder)}
    with subprocess.Popen([sys.executable, "-m", "scripts.gpu_check"], env=environment) as check:
        wait_until(Path("began").exists)
        check.send_signal(number)
    wait_until(lambda: not processes_in(folder))
    assert [case["status"] for case in written()["parts"]["quick"]] == ["cut off"]
    assert not written()["passed"]
    assert "it began, and has not ended" in Path("report/report.txt").read_text()


def test_a_rerun_keeps_a_result_until_it_has_a_new_one():
    def run(seconds, **summaries):
        part = new_part(machine_with(1), seconds=seconds)
        for name, summary in summaries.items():
            part.case(name, lambda summary=summary: {"summary": summary})
        part.end()
        return {case["name"]: case for case in written()["parts"]["part"]}

    run(100, one="old", other="old")
    for _ in range(2):
        cases = run(0, one="new")
        assert (cases["one"]["status"], cases["one"]["earlier"]["summary"]) == ("cut off", "old")
        assert cases["other"]["summary"] == "old"
    (case,) = run(100, one="new").values()
    assert case["summary"] == "new" and "earlier" not in case

    new_part(machine_with(2))
    (kept,) = Path("report").glob("report-before-*.json")
    assert not written()["parts"] and json.loads(kept.read_text())["parts"]["part"] == [case]


@pytest.mark.parametrize("gpus, link", [(1, None), (2, 3e11)])
def test_only_separate_gpus_give_a_links_rate(gpus, link):
    zrl = fake_zrl(
        "doctor(2, matmul_flops=1.0, all_gather_bytes=1e9 if 'ZRL_SHARE_GPU' in os.environ else 3e11)"
    )
    doctor.check(new_part(machine_with(gpus), zrl))
    # The rate has to outlast the next run's description of the machine.
    new_part(machine_with(gpus))
    (case,) = written()["parts"]["part"]
    assert (case["status"], case["shares_a_gpu"], "per_second" in case) == ("ok", not link, bool(link))
    assert written()["precisions"]["fp32"]["per_second"] == RATES | {"all_gather_bytes": link}


def test_a_case_fails_if_it_gets_too_few_ranks():
    doctor.check(new_part(machine_with(1), fake_zrl("doctor(1)")))
    assert written()["parts"]["part"][0]["summary"] == "it ran on 1 ranks, and not on 2"


def test_a_peer_that_fails_is_tried_in_other_settings(monkeypatch):
    def time_peer(part, work, job):
        if not job["gradient_checkpointing"]:
            raise PeerFailed("torch.OutOfMemoryError")
        if job["liger"]:
            raise PeerFailed("a fault in Liger")
        return {"summary": "fine"}

    monkeypatch.setattr(peers, "time_peer", time_peer)
    peers.time_peers(new_part(machine_with(1)), LORA_8B)
    cases = written()["parts"]["part"]
    assert [case["summary"] for case in cases] == ["torch.OutOfMemoryError", "a fault in Liger", "fine"]
    assert "without Liger" in cases[-1]["name"] and written()["passed"]


def test_overlapping_kernels_keep_the_gpu_busy_once():
    spans = [("void at::native::a", 0, 4e6), ("b", 1e6, 1e6), ("b", 3e6, 2e6), ("b", 9e6, 1e6)]
    events = [{"cat": "kernel", "name": name, "ts": start, "dur": length} for name, start, length in spans]
    Path("trace.json").write_text(json.dumps({"traceEvents": events}))
    summary = kernels.summarize_trace(Path("trace.json"))
    assert summary["gpu"] == {"launches": 4, "busy_seconds": 6, "span_seconds": 10}
    assert [(kernel["name"], kernel["calls"]) for kernel in summary["kernels"]] == [("a", 1), ("b", 3)]


def test_zrl_and_trl_are_timed_on_the_same_tokens_and_the_planner_reads_the_report(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    part = new_part(describe_machine(SIMULATED, None), SIMULATED)
    speed.measure(part, LORA_8B.small())
    ours, theirs = part.cases
    assert (ours["status"], theirs["status"]) == ("ok", "ok"), Path("report/report.txt").read_text()
    assert ours["tokens_per_step"] == theirs["tokens_per_step"]
    estimates = ours["planned_seconds_per_step"]
    assert 0 < estimates["data_sheet"] != estimates["measured_rates"]
    assert "x TRL with" in Path("report/report.txt").read_text()

    shared = part.case("two ranks", lambda: parity.compare(part, "dpo", "fp32", 2))
    assert shared["status"] == "ok" and shared["shares_a_gpu"], shared["summary"]
