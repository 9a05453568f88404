"""The output of a benchmark that runs alone."""

from benchmarks import fresh


def print_table(title, headings, rows):
    print(f"{title}\ngraphc is from {fresh.graphc_folder()}.\n")
    for cells in (headings, ["---", *["--:"] * (len(headings) - 1)], *rows):
        print(f"| {' | '.join(cells)} |")
    print()


def verdict(faults, peer="PyTorch"):
    """Prints whether the results agree, and returns the exit status."""
    print("\n".join(f"Against {peer}: {fault}" for fault in faults) or f"The results agree with {peer}'s.")
    return int(bool(faults))
