"""Turns a run of the benchmarks into the tables and charts of the docs.

Usage: python bench/report.py results.json
"""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from pages import ROOT, publish, table

Rows = dict[str, dict[str, dict[str, Any]]]  # by row, then by column: the facts of one timing
OWN = ("fastnn", "copy", "unfused")  # the columns that are no peers
WIN, LOSS = "#2a6fb0", "#c8442c"


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e6:.3g} µs" if seconds < 1e-4 else f"{seconds * 1e3:.3g} ms"


def machine(run: dict[str, Any]) -> str:
    info = run["machine_info"]
    return f"{info['cpu']['brand_raw']}, {info['fastnn']['threads']} threads, {info['fastnn']['instruction set']}"


def fastest_peer(row: dict[str, dict[str, Any]]) -> tuple[str, float]:
    """Its name, and its time over ours."""
    peer = min((name for name in row if name not in OWN), key=lambda name: row[name]["seconds"])
    return peer, row[peer]["seconds"] / row["fastnn"]["seconds"]


def report_operations(rows: Rows, hardware: str) -> None:
    versions = {name: facts["version"] for row in rows.values() for name, facts in row.items() if name not in OWN[1:]}
    leads = {name: fastest_peer(row) for name, row in rows.items() if set(row) - set(OWN)}
    columns = [*OWN, *(name for name in versions if name != "fastnn")]
    lines = [
        [name, str(tuple(row["fastnn"]["shape"])), f"**{leads[name][1]:.1f}x**" if name in leads else ""]
        + [duration(row[column]["seconds"]) if column in row else "" for column in columns]
        for name, row in rows.items()
    ]
    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    publish("operations", f"{hardware}. {software}.\n\n{table(['case', 'shape', 'lead', *columns], lines)}")

    figure = Figure(figsize=(8, 1 + 0.22 * len(leads)), layout="constrained")
    axes = figure.subplots()
    ratios = [lead for _, lead in leads.values()]
    axes.barh(list(leads), [r - 1 for r in ratios], left=1, color=[WIN if r >= 1 else LOSS for r in ratios])
    for row, (peer, lead) in enumerate(leads.values()):
        axes.text(max(lead, 1) * 1.04, row, f"{lead:.1f}x {peer}", verticalalignment="center", fontsize=8)
    axes.set(xscale="log", xlim=(min(*ratios, 1) / 1.1, max(ratios) * 4), ylim=(len(leads), -1))
    axes.set_title(f"The fastest peer's time over fastnn's\n{hardware}", fontsize=10)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(labelsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    figure.savefig(ROOT / "docs/leads.png", dpi=110)


def report_gpu(rows: Rows, hardware: str) -> None:
    columns = ["fastnn", "copy", "CuPy", "PyTorch"]
    lines = [
        [name, str(tuple(row["fastnn"]["shape"])), f"{row['copy']['seconds'] / row['fastnn']['seconds']:.0%}"]
        + [f"**{fastest_peer(row)[1]:.2f}x**" if set(row) - set(OWN) else ""]
        + [duration(row[column]["seconds"]) if column in row else "" for column in columns]
        for name, row in rows.items()
    ]
    device = next(iter(rows.values()))["fastnn"]["device"]
    publish("gpu", f"{device}.\n\n" + table(["case", "shape", "of a copy's bandwidth", "lead", *columns], lines))


def report_gains(section: str, rows: Rows, hardware: str) -> None:
    times = {name: (row["fastnn"]["unchanged"], row["fastnn"]["seconds"]) for name, row in rows.items()}
    lines = [[name, duration(old), duration(new), f"**{old / new:.2f}x**"] for name, (old, new) in times.items()]
    hardware = next(iter(rows.values()))["fastnn"].get("device", hardware)
    publish(section, f"{table(['job', 'without fastnn', 'with it', 'gain'], lines)}\n\n{hardware}.")


def report_jobs(rows: Rows, hardware: str) -> None:
    lines = []
    for name, row in rows.items():
        reading, old, new, outside = (row["fastnn"][fact] for fact in ("reading", "unchanged", "seconds", "outside"))
        lines.append([name, duration(old), duration(new), f"**{old / new:.1f}x**", f"{outside:.0%}", duration(reading)])
    header = ["job", "without fastnn", "with it", "gain", "of that outside fastnn", "reading the file"]
    publish("jobs", f"{table(header, lines)}\n\n{hardware}.")


def report_accessor(rows: Rows, hardware: str) -> None:
    lines = [
        [
            f"`{name}`",
            *(f"{duration(one['seconds'])}, **{one['unchanged'] / one['seconds']:.2f}x**" for one in row.values()),
        ]
        for name, row in rows.items()
    ]
    publish("xarray", f"{table(['call', *next(iter(rows.values()))], lines)}\n\n{hardware}.")


REPORTS = {"operations": report_operations, "models": partial(report_gains, "models"), "gpu": report_gpu}
REPORTS |= {name: partial(report_gains, name) for name in ("dask", "gpu-host")}
REPORTS |= {"jobs": report_jobs, "xarray": report_accessor}


def main(path: str) -> None:
    run = json.loads(Path(path).read_text())
    tables: dict[str, Rows] = {}
    for benchmark in run["benchmarks"]:
        facts = {"seconds": benchmark["stats"]["median"]} | benchmark["extra_info"]
        tables.setdefault(facts["table"], {}).setdefault(facts["row"], {})[facts["column"]] = facts
    for name, rows in tables.items():
        REPORTS[name](rows, machine(run))


if __name__ == "__main__":
    main(sys.argv[1])
