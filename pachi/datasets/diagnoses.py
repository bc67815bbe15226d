"""The class that a slide's label stands for, by the usual names of breast diagnoses."""

import re
from collections.abc import Iterable, Sequence

from pachi.datasets.labels import IGNORE, class_key, match_class, read_renames
from pachi.datasets.sheets import NOT_GIVEN
from pachi.errors import refuse

# Over a label's letters alone. Names that do not settle the class are left out on purpose, such
# as carcinoma, malignant, negative, atypical hyperplasia and phyllodes tumour of any grade.
_TYPE = r"(ductal|duct|lobular|mucinous|tubular|cribriform|medullary|metaplastic|micropapillary)"
_NST = r"(of)?(nst|nos|nospecialtype)"
_USUAL_NAMES = {
    "normal": r"normal(breast)?(tissue|parenchyma)?|healthy|unremarkable|nopathology",
    "benign": (
        r"benign(breast)?(lesion|tissue|disease|phyllodes(tumou?r)?)?|fa|fibroadenoma|udh|pash"
        r"|(sclerosing)?adenosis|(tubular|lactating)adenoma|(intraductal)?papilloma|radialscar"
        r"|fibrocystic(changes?|disease)?|usualductalhyperplasia|hamartoma|fatnecrosis"
    ),
    "in_situ": r"[dl]?cis|((ductal|lobular)?carcinoma)?insitu(carcinoma)?|intraductalcarcinoma",
    "invasive": (
        rf"(idc|ilc|ibc)({_NST})?|nst|(invasive|infiltrating|microinvasive)"
        rf"({_TYPE}|papillary|mammary|breast){{0,2}}(carcinoma|cancer)?({_NST})?"
        rf"|{_TYPE}carcinoma({_NST})?"
    ),
}


def usual_class(label: str) -> str | None:
    # A question mark or a second diagnosis makes a label the user's to settle.
    letters = re.sub(r"[\s_.,()-]+", "", label).casefold()
    return next(
        (name for name, usual in _USUAL_NAMES.items() if re.fullmatch(usual, letters)), None
    )


def resolve_labels(
    labels: Iterable[str], category_of: dict[str, str], pairs: Sequence[str]
) -> dict[str, str]:
    """Each label's class, or nothing if it is blank or ignored. Raises InputError for the rest.

    ``category_of`` holds the model's classes and subtypes, and ``pairs`` the `labels` setting.
    """
    renames, resolved, problems = read_renames(pairs), {}, []
    classes = list(dict.fromkeys(category_of.values()))
    for label in dict.fromkeys(labels):
        name = renames.get(class_key(label), label)
        if known := match_class(name, category_of):
            resolved[label] = category_of[known]
        elif class_key(name) in (*NOT_GIVEN, "?", "unknown", IGNORE):
            resolved[label] = ""
        elif known := match_class(usual_class(name) or "", classes):
            resolved[label] = known
        else:
            problems.append(f"{name!r} is none of the model's classes: {', '.join(classes)}.")
    refuse(
        "The list of labels",
        problems,
        f"Say what each means, as in labels='OLD:{classes[-1]},OTHER:{IGNORE}'. To validate "
        "nothing, set columns=label:none.",
    )
    return resolved
