"""What becomes of slides assembled from BACH's test images.

    python benchmarks/slide_calls.py --bach DIR --work DIR

Each slide has 4 x 4 fields, which are normal or benign at random. In some, one field or a square
of four is carcinoma, in situ or invasive.
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np
from common import mosaic, read_cohort, row, snakemake
from sklearn.metrics import roc_auc_score

from pachi.datasets.bach import read_bach
from pachi.slides.pyramid import write_pyramid

CARCINOMAS, MPP, SIDE = ("in_situ", "invasive"), 0.84, 4
# By the carcinoma and the side of its square, how many slides.
KINDS = {("none", 0): 60, **{(name, side): 30 for side in (2, 1) for name in CARCINOMAS}}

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
    for (kind, side), count in KINDS.items():
        for number in range(count):
            clear = rng.permutation([patch for patch in test if patch.label not in CARCINOMAS])
            fields = clear[: SIDE**2].reshape(SIDE, SIDE)
            lesion = rng.permutation([patch for patch in test if patch.label == kind])
            top, left = rng.integers(SIDE - side + 1, size=2)
            fields[top : top + side, left : left + side] = lesion[: side**2].reshape(side, side)
            if not (path := args.work / folder / f"{kind}-{side}-{number}.svs").exists():
                write_pyramid(path, mosaic(list(fields.flat), SIDE, MPP), MPP)
    snakemake(args.work, slides=folder, results="calls", model=args.model)
    cohort, answers = read_cohort(args.work / "calls"), ("normal", "benign", "no_call", *CARCINOMAS)
    scores = {}
    row("Carcinoma", "Fields of it", *answers, "AUC", "Mean `tumour_score`")
    for kind, side in KINDS:
        own = [slide for slide in cohort if slide["slide"].startswith(f"{kind}-{side}-")]
        calls = Counter(slide["category"] or slide["status"] for slide in own)
        scores[kind] = [float(slide["tumour_score"]) for slide in own]
        truth = [False] * len(scores["none"]) + [True] * len(own)
        auc = f"{roc_auc_score(truth, scores['none'] + scores[kind]):.2f}" if side else ""
        row(kind, side**2, *map(calls.__getitem__, answers), auc, f"{np.mean(scores[kind]):.2f}")
