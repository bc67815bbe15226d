"""What becomes of slides assembled from BACH's test images.

    python benchmarks/slide_calls.py --bach DIR --work DIR

Small slides have 8 fields, and large ones 36. Half of each have carcinoma, in situ or invasive in
turn: 2 fields of the 8, and 1 of the 36. All other fields are normal or benign, at random.
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np
from common import mosaic, read_cohort, row, snakemake
from sklearn.metrics import roc_auc_score

from pachi.datasets.bach import read_bach
from pachi.slides.pyramid import write_pyramid

CARCINOMAS, MPP = ("in_situ", "invasive"), 0.84
# Slides, rows, columns, and fields of carcinoma.
SIZES = {"small": (40, 2, 4, 2), "large": (20, 6, 6, 1)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--bach", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--model", default="default")
    args = parser.parse_args()
    test = [patch for patch in read_bach(args.bach) if patch.test]
    rng, folder = np.random.default_rng(args.seed), f"assembled-{args.seed}"
    for size, (slides, rows, columns, lesions) in SIZES.items():
        for number in range(slides):
            kind = "none" if number % 2 else CARCINOMAS[number // 2 % 2]
            clear = rng.permutation([patch for patch in test if patch.label not in CARCINOMAS])
            fields = list(clear[: rows * columns])
            if kind != "none":
                lesion = rng.permutation([patch for patch in test if patch.label == kind])
                first = rng.integers((rows - lesions + 1) * columns)
                fields[first : first + lesions * columns : columns] = lesion[:lesions]
            if not (path := args.work / folder / f"{size}-{kind}-{number}.svs").exists():
                write_pyramid(path, mosaic(fields, columns, MPP), MPP)
    snakemake(args.work, slides=folder, results="calls", model=args.model)
    cohort = read_cohort(args.work / "calls")
    calls = Counter((*s["slide"].split("-")[:2], s["category"] or s["status"]) for s in cohort)
    answers = ("normal", "benign", "no_call", *CARCINOMAS)
    row("Slide", "Carcinoma", *answers)
    for size in SIZES:
        for kind in ("none", *CARCINOMAS):
            row(size, kind, *(calls[size, kind, answer] for answer in answers))
    for size in SIZES:
        own = [slide for slide in cohort if slide["slide"].startswith(size)]
        scored = ["-none-" not in s["slide"] for s in own], [float(s["tumour_score"]) for s in own]
        print(f"The AUC of tumour_score on {size} slides is {roc_auc_score(*scored):.2f}.")
