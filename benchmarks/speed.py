"""Times each stage and each interface, beside tiatoolbox and WSInfer. Run it on a quiet machine.

    python benchmarks/speed.py --bach DIR --scans DIR --work DIR [--wsinfer PYTHON] [PART ...]

It prints Markdown tables. docs/speed.md has the method and the current figures.
"""

import argparse
import os
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # As in a job. The peers' PyTorch does not use it.

from beside_peers import default_model, embedding, engines, paper_model, reading
from inputs import Bench
from stages import dry_runs, interfaces, large_slides, many_slides, viewer

from pachi.datasets.bach import read_bach

PARTS = {
    part.__name__: part
    for part in (
        *(default_model, paper_model, embedding, engines, reading),
        *(large_slides, viewer, many_slides, dry_runs, interfaces),
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--bach", type=Path, required=True, help="slides are assembled from it")
    parser.add_argument("--work", type=Path, required=True, help="a folder for about 6 GB")
    parser.add_argument("--wsinfer", type=Path, help="the python of an environment with WSInfer")
    parser.add_argument("--scans", type=Path, required=True, help="as in docs/model-card.md")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    fields = [patch for patch in read_bach(args.bach) if not patch.test]
    wsinfer = args.wsinfer and args.wsinfer.absolute()
    bench = Bench(args.work.absolute(), fields, args.scans.absolute(), wsinfer)
    for name in args.parts or PARTS:
        print(f"\n## {name}\n")
        PARTS[name](bench)
