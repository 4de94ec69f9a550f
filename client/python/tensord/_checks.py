"""Checks of arguments that name the option at fault, as the extension's parsing would not."""

import operator
from typing import Any

from tensord._errors import BadType, BadValue


def integer(option: str, value: Any, least: int | None = None) -> int:
    """`value` as a Python integer. It may be numpy's or torch's."""
    try:
        number = operator.index(value)
    except TypeError:
        raise BadType(f"{option} must be an integer, not {value!r}") from None
    if least is not None and number < least:
        raise BadValue(f"{option} must be at least {least}, not {number}")
    return number


def optional_integer(option: str, value: Any, least: int | None = None) -> int | None:
    return None if value is None else integer(option, value, least)
