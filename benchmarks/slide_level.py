"""Slide-level learning: whether it finds carcinoma on assembled slides, and its speed at scale.

    python benchmarks/slide_level.py assembled --bach DIR --work DIR [--encoder NAME --mpp 0.5]
    python benchmarks/slide_level.py scale --work DIR

`assembled` makes 60 slides of 8 of BACH's training fields. Half have carcinoma in 1 or 2 of them.
`scale` writes 12 GB of synthetic embeddings, and needs `pip install torchmil` for its peer.
"""

import argparse
import sys
from pathlib import Path

import h5py
import numpy as np
import torch
from common import mosaic, read_csv, row, snakemake, timed
from sklearn.metrics import roc_auc_score

from pachi.datasets.bach import BACH_FIELD_UM, read_bach
from pachi.models.attention import load_attention
from pachi.slides.pyramid import write_pyramid
from pachi.store.embeddings import Embeddings

CARCINOMAS, MPP, MARGIN_UM = ("in_situ", "invasive"), 0.84, 600
BLOCKS, SLIDES_A_BLOCK, FIELDS, COLUMNS = 5, 12, 8, 4
SLIDES, TILES, FEATURES, FOLDS = 1000, 3000, 1024, 5
PEER_EPOCHS = 2


def _assemble(bach: Path, folder: Path) -> dict[str, list[int]]:
    """Writes the slides and their sheet. Returns which fields of each slide are carcinoma.

    Neighbouring files often share a patient, so each `site` has a run of them to itself.
    """
    training, rng = [p for p in read_bach(bach) if not p.test], np.random.default_rng(0)
    by_class = {
        label: [p for p in training if p.label == label] for label in {p.label for p in training}
    }
    lines, lesions = [], {}
    for block in range(BLOCKS):
        own = {label: np.array_split(by_class[label], BLOCKS)[block] for label in sorted(by_class)}
        carcinoma = list(rng.permutation([*own["in_situ"], *own["invasive"]]))
        for number in range(SLIDES_A_BLOCK):
            name = f"s{block}-{number}"
            fields = list(rng.permutation([*own["normal"], *own["benign"]])[:FIELDS])
            lesions[name] = rng.permutation(FIELDS)[: (0, 1, 0, 2)[number % 4]].tolist()
            for place in lesions[name]:
                fields[place] = carcinoma.pop()
            if not (path := folder / f"{name}.svs").exists():
                write_pyramid(path, mosaic(fields, COLUMNS, MPP), MPP)
            lines.append([path.name, str(block), "carcinoma" if lesions[name] else "clear"])
    shuffled = rng.permutation([line[2] for line in lines])
    text = (",".join([*line, label]) for line, label in zip(lines, shuffled, strict=True))
    (folder / "sheet.csv").write_text("\n".join(["path,site,finding,shuffled", *text]))
    return lesions


def _attention_on_lesions(model: Path, embeddings: Path, lesions: dict[str, list[int]]) -> str:
    """By the fold that held each slide out."""
    heads, shares, areas, tops = load_attention(model), [], [], []
    for slide in read_csv(model / "cross_validation.csv"):
        if places := lesions[slide["slide"]]:
            path, fold = embeddings / f"{slide['slide']}.h5", int(slide["fold"])
            with h5py.File(path) as file:
                centres = file["coords_um"][:] + file.attrs["tile_size_um"] / 2
            columns, rows = ((centres - MARGIN_UM) // BACH_FIELD_UM).clip(0, (COLUMNS - 1, 1)).T
            inside = np.isin(rows * COLUMNS + columns, places)
            attention = heads.of_slide(Embeddings(path).read(), slice(fold - 1, fold))[1]
            shares.append(attention[inside].sum())
            areas.append(inside.mean())
            tops.append(inside[attention.argmax()])
    return (
        f"{np.mean(shares):.0%} on {np.mean(areas):.0%} of the tiles; "
        f"the first tile in {sum(tops)} of {len(tops)}"
    )


def assembled(args: argparse.Namespace) -> None:
    lesions = _assemble(args.bach, args.work / "assembled")
    config = {"slides": "assembled/sheet.csv", "results": "slide-level", "fold_by": "site"}
    config |= {"encoder": args.encoder, "model_mpp": args.mpp, "device": "auto"}
    row("Labels", "Seconds", "AUC", "Mean pooling", "Attention on carcinoma")
    for target in ("finding", "shuffled"):
        seconds = snakemake(args.work, "train", **config, target=target, name=target).seconds
        model = args.work / "slide-level/models" / target
        aucs = [
            roc_auc_score(
                [r["label"] == "carcinoma" for r in rows],
                [float(r["prob_carcinoma"]) for r in rows],
            )
            for rows in (
                read_csv(model / name) for name in ("cross_validation.csv", "baseline.csv")
            )
        ]
        embeddings = args.work / "slide-level/embeddings" / Path(args.encoder).name
        attention = _attention_on_lesions(model, embeddings, lesions)
        row(target, f"{seconds:.0f}", *(f"{auc:.2f}" for auc in aucs), attention)


def _cohort(folder: Path) -> tuple[list[Path], np.ndarray, np.ndarray]:
    """Files, labels and folds. Tiles are of 16 kinds of tissue, shifted for each slide, in noise.

    In a positive slide, 1 to 10% of the tiles are moved in one direction.
    """
    rng, numbers = np.random.default_rng(0), np.arange(SLIDES)
    kinds, lesion = rng.standard_normal((16, FEATURES), "f4"), rng.standard_normal(FEATURES, "f4")
    paths = [folder / f"{number}.h5" for number in numbers]
    folder.mkdir(exist_ok=True)
    for number, path in enumerate(paths):
        if not path.exists():
            own = np.random.default_rng([1, number])
            features = 3.5 * own.random((TILES, FEATURES), "f4")
            features += kinds[own.choice(16, TILES, p=own.dirichlet(np.ones(16)))]
            features += 0.3 * own.standard_normal(FEATURES, "f4")
            features[own.random(TILES) < number % 2 * own.uniform(0.01, 0.1)] += 0.3 * lesion
            with h5py.File(path, "w") as file:
                file["features"] = features - 1.75
    return paths, numbers % 2, numbers // 2 % FOLDS


def ours(args: argparse.Namespace) -> None:
    from pachi.training.slide_level.fit import cross_validate

    paths, labels, folds = _cohort(args.work / "embeddings")
    found = cross_validate(list(map(Embeddings, paths)), labels, np.arange(SLIDES), folds)
    print("\n", roc_auc_score(labels, found.logits[:, 1] - found.logits[:, 0]))


def torchmil(args: argparse.Namespace) -> None:
    """Its gated ABMIL at its defaults, on one whole slide a step."""
    from torchmil.models import ABMIL

    paths, labels, folds = _cohort(args.work / "embeddings")
    scores, rng = np.zeros(SLIDES), np.random.default_rng(0)
    bags = list(map(Embeddings, paths))
    for fold in range(FOLDS):
        torch.manual_seed(fold)
        model = ABMIL((FEATURES,), gated=True)
        optimiser = torch.optim.Adam(model.parameters(), 2e-4)
        for _ in range(PEER_EPOCHS):
            for n in rng.permutation(np.flatnonzero(folds != fold)):
                truth = torch.tensor([float(labels[n])])
                losses = model.compute_loss(truth, torch.tensor(bags[n].read())[None])[1]
                optimiser.zero_grad()
                sum(losses.values()).backward()
                optimiser.step()
        with torch.inference_mode():
            for n in np.flatnonzero(folds == fold):
                scores[n] = model.eval()(torch.tensor(bags[n].read())[None]).item()
    print("\n", roc_auc_score(labels, scores))


def scale(args: argparse.Namespace) -> None:
    _cohort(args.work / "embeddings")
    row("Tool", "Seconds", "Peak GB", "AUC")
    for tool in ("ours", "torchmil"):
        job = timed(
            [sys.executable, Path(__file__).resolve(), tool, "--work", args.work], args.work
        )
        row(
            tool, f"{job.seconds:.0f}", f"{job.peak_gb:.1f}", f"{float(job.output.split()[-1]):.3f}"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (assembled, scale, ours, torchmil)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--work", type=lambda path: Path(path).absolute(), required=True)
    parser.add_argument("--bach", type=Path)
    parser.add_argument("--encoder", default="default")
    parser.add_argument("--mpp", type=float, default=1.1)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    parts[args.part](args)
