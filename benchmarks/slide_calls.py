"""Sensitivity and specificity of the slide call, on slides assembled from BACH's test images.

    python benchmarks/slide_calls.py --bach DIR --work DIR

Half of the slides have a block of carcinoma on a quarter of their tissue, in situ or invasive in
turn. All other fields are normal or benign, at random. A slide without a call is a miss.
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np
from common import mosaic, read_cohort, row, snakemake

from pachi.datasets.bach import read_bach
from pachi.slides.pyramid import write_pyramid

ROWS, COLUMNS, CARCINOMAS = 2, 4, ("in_situ", "invasive")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--bach", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--slides", type=int, default=40)
    args = parser.parse_args()
    test, rng = [patch for patch in read_bach(args.bach) if patch.test], np.random.default_rng(0)
    for number in range(args.slides):
        kind = "none" if number % 2 else CARCINOMAS[number // 2 % 2]
        clear = rng.permutation([patch for patch in test if patch.label not in CARCINOMAS])
        fields = list(clear[: ROWS * COLUMNS])
        if kind != "none":
            lesion = rng.permutation([patch for patch in test if patch.label == kind])
            fields[rng.integers(COLUMNS) :: COLUMNS] = lesion[:ROWS]
        if not (path := args.work / "assembled" / f"{kind}-{number}.svs").exists():
            write_pyramid(path, mosaic(fields, COLUMNS), 0.5)
    snakemake(args.work, slides="assembled", results="calls")
    calls = Counter(
        (slide["slide"].partition("-")[0], slide["category"] or slide["status"])
        for slide in read_cohort(args.work / "calls")
    )
    answers = ("normal", "benign", *CARCINOMAS, "no_call")
    row("Carcinoma", *answers)
    for kind in ("none", *CARCINOMAS):
        row(kind, *(calls[kind, answer] for answer in answers))
    found = sum(calls[kind, answer] for kind in CARCINOMAS for answer in CARCINOMAS)
    cleared = calls["none", "normal"] + calls["none", "benign"]
    without = args.slides // 2
    print(f"Sensitivity {found / (args.slides - without):.2f}, specificity {cleared / without:.2f}")
