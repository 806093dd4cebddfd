"""Run the benchmarks, all or those named, and fail if a target is missed. A full run rewrites docs/benchmarks.md."""

import re
import sys
from pathlib import Path

from benchmarks import incidents, overhead, scaling, stacks
from benchmarks.timing import run_suites

PAGE = Path(__file__).resolve().parent.parent / "docs" / "benchmarks.md"
SUITES = (
    overhead.synthetic,
    overhead.alternatives,
    overhead.real_models,
    stacks.stacks,
    stacks.tracing,
    overhead.imports,
    incidents.snapshots,
    incidents.bundles,
    incidents.diagnosis,
    incidents.frequent_faults,
    scaling.scaling,
)


def main(names: list[str]) -> int:
    suites = {suite.__name__: suite for suite in SUITES}
    if not suites.keys() >= set(names):
        sys.exit(f"The benchmarks are: {' '.join(suites)}")
    table, holds = run_suites([suites[name] for name in names or suites])
    if not names:
        before, _, after = re.split(r"<!-- /?benchmark -->", PAGE.read_text())
        PAGE.write_text(f"{before}<!-- benchmark -->\n{table}\n<!-- /benchmark -->{after}")
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
