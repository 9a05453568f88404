"""Results as Markdown. A row's results are its batch size and, under "by", each contender's measurements."""

from collections import defaultdict
from statistics import geometric_mean

from benchmarks.agreement import disagreements
from benchmarks.measure import CONTENDERS
from benchmarks.rows import ROWS

_GPU_NOTES = """
Inputs start on the GPU, unless a row is fed from the host, and every step brings its loss to the host.
Eager is the fastest of the PyTorch columns, which have cuDNN's benchmark mode on. torch.compile uses CUDA
graphs, but not for an LSTM or CTC's recursion, which it leaves to eager. PyTorch's half precisions are
autocast, with a GradScaler for float16.
Memory is what the process holds on the card above an empty context; PyTorch's is its leanest eager column's.
Compile time is graphc's, with tuning, from an empty cache."""


def _finished(row):
    """graphc's measurements or None, and the peers'."""
    done = {name: result for name, result in row["by"].items() if "failure" not in result}
    return done.pop("graphc", None), done


def _eager(row):
    return [peer for name, peer in _finished(row)[1].items() if name.startswith("torch")]


def ratio(row, peers=None):
    """The fastest of these peers' times, or of all, over graphc's."""
    ours, everyone = _finished(row)
    peers = everyone.values() if peers is None else peers
    times = [peer["seconds"] for peer in peers if "seconds" in peer]
    return ours and "seconds" in ours and times and min(times) / ours["seconds"]


def faults(row):
    """What makes the row's figures worthless. A peer that fails only leaves a gap."""
    ours = row["by"].get("graphc", {})
    found = [f"graphc: {ours['failure']}"] if "failure" in ours else _disagreements(row)
    return found + ours.get("warnings", [])


def _disagreements(row):
    ours, peers = _finished(row)
    found = {name: ours and disagreements(ours["evidence"], peer["evidence"]) for name, peer in peers.items()}
    return [
        f"against {name}, {'; '.join(texts[:3])}" + f"; and {len(texts) - 3} more" * (len(texts) > 3)
        for name, texts in found.items()
        if texts
    ]


def milliseconds(result):
    if "failure" in result:
        return result["failure"]
    if "seconds" not in result:
        return "not timed"
    ms = 1000 * result["seconds"]
    return f"{ms:,.0f}" if ms >= 100 else f"{ms:#.3g}"


def _cells(name, row, device, comparisons):
    """By heading. `comparisons` are the device's own columns."""
    ours, peers = _finished(row)
    timed = ours and "seconds" in ours
    eager = [peer.get("bytes") for peer in _eager(row)]
    return {
        "Work": ROWS[name].title,
        "Batch": str(row["batch"]),
        **{
            heading: who in row["by"] and milliseconds(row["by"][who])
            for who, (heading, _, _) in CONTENDERS[device].items()
        },
        **comparisons(row),
        "graphc MiB": timed and ours["bytes"] and f"{ours['bytes'] / 2**20:,.0f}",
        "PyTorch MiB": eager and all(eager) and f"{min(eager) / 2**20:,.0f}",
        "Compile s": timed and f"{ours['compile_seconds']:.1f}",
        "Agree": ours and peers and ("NO" if _disagreements(row) else "yes"),
    }


def _table(rows, device, comparisons):
    body = [_cells(name, row, device, comparisons) for name, row in rows.items()]
    table = [body[0].keys(), ["---", *["--:"] * (len(body[0]) - 1)], *(cells.values() for cells in body)]
    return ["| " + " | ".join(cell or "" for cell in cells) + " |" for cells in table]


def _caveats(rows):
    if any(result.get("reused") for row in rows.values() for result in row["by"].values()):
        yield "**Peers' figures come from an earlier run, so the ratios are only a guide.**"


def _fault_lines(rows):
    return [f"\n**{name}**: {fault}" for name, row in rows.items() for fault in faults(row)]


def _step_lines(rows):
    for name, row in rows.items():
        if steps := row["by"].get("graphc", {}).get("steps"):
            yield from ("", f"graphc's steps in **{name}**, each timed by itself:", "")
            yield from ("| Step | ms | Work | Method |", "|---|--:|---|---|")
            for number, title, method, seconds in steps:
                time = milliseconds({} if seconds is None else {"seconds": seconds})
                yield f"| {number} | {time} | {title[:120]} | {method} |"


def gpu_markdown(results):
    """A table for each precision."""

    def comparisons(row):
        compiled = [peer for name, peer in _finished(row)[1].items() if name == "compile"]
        ratios = {"Eager / graphc": ratio(row, _eager(row)), "Compiled / graphc": ratio(row, compiled)}
        return {heading: value and f"{value:.2f}" for heading, value in ratios.items()}

    tables = []
    for precision, rows in results["precisions"].items():
        lines = [f"{results['card']}. Median ms a step between CUDA events, in {precision}.", ""]
        lines += _table(rows, "cuda", comparisons)
        lines += [*(f"\n{text}" for text in _caveats(rows)), *_fault_lines(rows), *_step_lines(rows)]
        tables += ["\n".join(lines)]
    return "\n\n".join(tables) + "\n" + _GPU_NOTES


def markdown(results):
    rows, peak = results["rows"], results["peak_flops"]

    def comparisons(row):
        ours, _ = _finished(row)
        return {
            "Fastest peer / graphc": ratio(row) and f"{ratio(row):.2f}",
            "Share of peak": ours and ours["flops"] and f"{ours['flops'] / ours['seconds'] / peak:.0%}",
        }

    lines = [f"{results['processor']}; peak {peak / 1e9:.0f} GFLOP/s. Median ms a step, in float32.", ""]
    lines += _table(rows, "cpu", comparisons)
    lines += ["", "Memory is the peak above that after imports; PyTorch's is its leaner eager format's."]
    lines += ["Compile time is graphc's, from an empty cache.", *_caveats(rows)]

    groups = defaultdict(list)
    for name, row in rows.items():
        if ratio(row):
            groups[ROWS[name].group].append(ratio(row))
    lines += ["", "Fastest peer / graphc, as geometric means:", ""] if groups else []
    for group, ratios in groups.items():
        count = f"{len(ratios)} of {sum(row.group == group for row in ROWS.values())} rows"
        lines += [f"- {group}: {geometric_mean(ratios):.2f} ({count}, lowest {min(ratios):.2f})"]
    return "\n".join([*lines, *_fault_lines(rows), *_step_lines(rows)])
