"""What stays the same when people and spreadsheets spell one value in several ways."""

import re
import unicodedata


def whole_number(text: str) -> str:
    """7.0 and 7,0 as 7. Any other text stays, as does 7,000, which may be thousands."""
    match = re.fullmatch(r"([-+]?\d+)[.,](?!000$)0+", text)
    return match[1] if match else text


def plain(text: str) -> str:
    """Without letter case, wide letters, a closing full stop or a whole number's decimals."""
    return whole_number(re.sub(r"(?<=\w)\.$", "", unicodedata.normalize("NFKC", text))).casefold()


def group_key(name: str) -> str:
    """What patients or sites share that may be one, such as 007 and 7, or P-01 and p1.

    It errs towards joining: strangers in one fold do no harm, and one person in two folds does.
    """
    unpadded = re.sub(r"(?<!\d)0+(?=\d)", "", plain(name))
    return re.sub(r"(?<=\d)[\s_-]+(?=\d)|([\s_-]+)", lambda gap: "" if gap[1] else " ", unpadded)
