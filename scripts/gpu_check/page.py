"""The report as a page of text."""

import textwrap

from .machine import Facts, Machine

# A case's `status` is one of these. A peer's failure says nothing about zrl, so it does not fail the check.
OK, FAILED, SKIPPED, CUT_OFF, PEER_FAILED = "ok", "failed", "skipped", "cut off", "peer failed"
KERNELS_ON_THE_PAGE = 8
INDENT = " " * 16


def render_page(verdict: str, machine: Machine, rates: Facts, parts: dict[str, list[Facts]]) -> str:
    lines = [verdict, ", ".join(f"{name} {version}" for name, version in machine.versions.items())]
    if machine.failure:
        lines.append(f"The doctor did not describe this machine: {machine.failure}")
    if not machine.has_real_gpus:
        lines.append("No figure here is a real GPU's, and small models and rows stand in for those named.")
    flops = {"measured": machine.measured_flops, "data sheet": machine.data_sheet_flops}
    known = [f"{name} {rate / 1e12:.4g} TFLOP/s" for name, rate in flops.items() if rate]
    lines.append(f"A large bf16 matmul: {', '.join(known) or 'not measured'}")
    lines.append(f"Bandwidth: {describe_bandwidths(rates) or 'not measured'}")

    comparisons = [line for cases in parts.values() for line in compare_with_peers(cases)]
    if comparisons:
        lines += ["\n== zrl beside the fastest setting of its peer", *comparisons]
    for part, cases in parts.items():
        lines += [f"\n== {part}", *map(describe_case, cases)]
    return "\n".join(lines) + "\n"


def describe_bandwidths(rates: Facts) -> str:
    return ", ".join(
        f"{name.removesuffix('_bytes').replace('_', '-')} {rate / 1e9:.1f} GB/s"
        for name, rate in rates.items()
        if name.endswith("_bytes") and rate
    )


def compare_with_peers(cases: list[Facts]) -> list[str]:
    """Returns a line for each of zrl's timed cases. A peer's case names zrl's in `beside`."""
    results = [case.get("earlier", case) for case in cases]
    timed = [case for case in results if case["status"] == OK and "tokens_per_second" in case]
    lines = []
    for ours in (case for case in timed if "beside" not in case):
        line = f"  {ours['name']}: {ours['tokens_per_second']:,.0f} tokens/s"
        peers = [case for case in timed if case.get("beside") == ours["name"]]
        if peers:
            fastest = max(peers, key=lambda case: case["tokens_per_second"])
            line += f", {ours['tokens_per_second'] / fastest['tokens_per_second']:.2f} x {fastest['peer']}"
        else:
            line += ", with no peer's figure"
        lines.append(line)
    return lines


def describe_case(case: Facts) -> str:
    first, *details = case["summary"].split("\n")
    details += [
        f"{kernel['share']:6.1%} {kernel['calls']:6} x {kernel['name'][:80]}"
        for kernel in case.get("kernels", [])[:KERNELS_ON_THE_PAGE]
    ]
    if "earlier" in case:
        details += ["An earlier run gave:", describe_case(case["earlier"])]
    return "\n".join(
        [
            f"  {case['status']:12}{case['name']}: {first}",
            *(textwrap.indent(line, INDENT) for line in details),
        ]
    )
