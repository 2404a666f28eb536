"""Names in one file that may or may not be one thing, such as `38` and `038`."""

from collections import defaultdict
from collections.abc import Sequence

from fedmix_common.data.files.notices import notice
from fedmix_common.data.files.problems import UnsettledError
from fedmix_common.data.files.raw_dataset import Named, Request
from fedmix_common.data.names import equal_numbers, listed, tidy


def checked_names(values: Sequence[object], where: str, request: Request) -> Named:
    check_spellings(list(dict.fromkeys(values)), where, request)
    return Named.of(values, request.data.spellings)


def check_spellings(values: Sequence[object], where: str, request: Request) -> None:
    """Case and punctuation seldom matter, so they get a warning. In a code, each digit may."""
    if request.data.spellings:
        return
    forms = sorted({tidy(value, "different") for value in values})
    if equal := equal_numbers(forms):
        is_code = any(form[0] == "0" and form[1:2].isdigit() for form in equal)
        raise UnsettledError(
            f"{where} holds {listed(equal)}. Set data.spellings to 'same' if equal numbers are one "
            "value, or to 'different' if they are codes that differ.",
            spellings="different" if is_code else "same",
        )
    merged = defaultdict(list)
    for form, code in zip(forms, Named.of(forms).codes, strict=True):
        merged[code].append(form)
    if alike := [listed(group) for group in merged.values() if len(group) > 1]:
        notice(
            f"{where}: these spellings count as one value: {'; '.join(alike[:5])}. "
            "If they differ, add --set data.spellings=different."
        )
