"""Run the benchmarks, all or those named, and fail if a target is missed. A full run rewrites docs/performance.md."""

import contextlib
import logging
import os
import platform
import re
import sys
import tempfile
import warnings
from pathlib import Path

import lightning
import torch

from benchmarks import incidents, overhead, scaling
from benchmarks.timing import DEVICE

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
SUITES = (overhead.synthetic, overhead.real_models, overhead.plain_loop, overhead.imports)
SUITES += (incidents.snapshots, incidents.bundles, incidents.diagnosis, incidents.frequent_faults, scaling.scaling)


def hardware() -> str:
    versions = f"torch {torch.__version__} and Lightning {lightning.__version__}"
    if DEVICE.type == "cuda":
        return f"Measured on one {torch.cuda.get_device_name()}, with {versions}."
    cpu = platform.machine()
    with contextlib.suppress(OSError, IndexError):
        cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return f"Measured on one thread of a CPU ({cpu}), with {versions}. **No GPU was measured.**"


def main(names: list[str]) -> int:
    suites = {suite.__name__: suite for suite in SUITES}
    if not suites.keys() >= set(names):
        sys.exit(f"The benchmarks are: {' '.join(suites)}")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    lines, holds = [hardware(), "", "| Work | Cost: median (quartiles) | Target |", "|---|---|---|"], True
    print(*lines, sep="\n")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for row in (row for name in names or suites for row in suites[name]()):
            holds &= row.holds
            lines.append(f"| {row.work} | {row.measured} | {row.target}{'' if row.holds else ': **missed**'} |")
            print(lines[-1], flush=True)
        os.chdir(PAGE.parent)
    if not names:
        before, _, after = re.split(r"<!-- /?benchmark -->", PAGE.read_text())
        PAGE.write_text("\n".join([f"{before}<!-- benchmark -->", *lines, f"<!-- /benchmark -->{after}"]))
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
