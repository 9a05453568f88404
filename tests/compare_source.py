"""Compares the source that two commits generate for the functions in source_corpus.py.

The status is 0 if it is the same, 1 if it differs, and 2 if a side could not be planned.
"""

import argparse
import difflib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CORPUS = Path(__file__).with_name("source_corpus.py")


class Failure(Exception):
    pass


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, **options)
    if done.returncode:
        raise Failure(f"`{' '.join(map(str, command))}` failed:\n{done.stderr.decode(errors='replace')}")
    return done.stdout


def sources_in(tree, cases):
    """Both sides run the working tree's corpus, with none of the user's settings or remembered methods."""
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"PYTHONPATH": str(tree), "GRAPHC_FLAGS": f"cache_dir={empty}"}
        found = json.loads(output_of(sys.executable, "-P", CORPUS, *cases, cwd=empty, env=environment))
    if not Path(found["package"]).is_relative_to(tree):  # an installed graphc would always equal itself
        raise Failure(f"graphc was imported from {found['package']}, and not from {tree}")
    return found["sources"]


def sources_at(commit, cases):
    with tempfile.TemporaryDirectory() as tree:
        output_of("tar", "-x", "-C", tree, input=output_of("git", "archive", commit, cwd=ROOT))
        return sources_in(Path(tree), cases)


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.compare_source", description=__doc__)
    parser.add_argument("old", metavar="OLD", help="a commit")
    parser.add_argument("new", metavar="NEW", nargs="?", help="another; by default the working tree")
    parser.add_argument("--case", action="append", default=[], help="only this one; it may be repeated")
    parser.add_argument("--varying", action="store_true", help="add sizes that vary; this needs a C compiler")
    options = parser.parse_args(argv)
    cases = options.case + ["--varying"] * options.varying
    try:
        old = sources_at(options.old, cases)
        new = sources_at(options.new, cases) if options.new else sources_in(ROOT, cases)
    except Failure as error:
        parser.exit(2, f"{error}\n")
    changed = [label for label in old | new if old.get(label) != new.get(label)]
    for label in changed:
        sides = [side.get(label, "").splitlines() for side in (old, new)]
        titles = [f"{name or 'working tree'}: {label}" for name in (options.old, options.new)]
        print(*difflib.unified_diff(*sides, *titles, lineterm=""), sep="\n")
    print(f"{len(changed)} of {len(old | new)} sources differ")
    return 1 if changed else 0


if __name__ == "__main__":
    sys.exit(main())
