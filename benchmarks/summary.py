"""The output of a benchmark that runs alone."""

from benchmarks import fresh


def print_table(title, headings, rows):
    print(f"{title}\ngraphc is from {fresh.graphc_folder()}.\n")
    for cells in (headings, ["---", *["--:"] * (len(headings) - 1)], *rows):
        print(f"| {' | '.join(cells)} |")
    print()


def verdict(faults):
    """Prints whether the results agree, and returns the exit status."""
    print("\n".join(f"Against PyTorch: {fault}" for fault in faults) or "The results agree with PyTorch's.")
    return int(bool(faults))
