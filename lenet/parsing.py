"""Parsers for settings, which come as command-line text or as Python values.

A parser returns the value. Its ValueError describes the expected value.
"""

import math
import re
from collections.abc import Callable
from typing import Any

from lenet.errors import UserError
from lenet.text import format_list

Parser = Callable[[Any], Any]


def parse_setting(name: str, value: Any, parser: Parser) -> Any:
    try:
        return parser(value)
    except ValueError as error:
        raise UserError(f"{name} is {value!r}, not {error}.") from None


def make_int_parser(minimum: int, maximum: int) -> Parser:
    def parse_int(value: Any) -> int:
        if not str(value).isdecimal() or not minimum <= int(value) <= maximum:
            raise ValueError(f"an integer from {minimum} to {maximum:,}")
        return int(value)

    return parse_int


def make_float_parser(is_valid: Callable[[float], bool], expected: str) -> Parser:
    def parse_float(value: Any) -> float:
        try:
            number = float(str(value))
        except ValueError:
            number = math.nan
        if not (math.isfinite(number) and is_valid(number)):
            raise ValueError(f"a number {expected}")
        return number

    return parse_float


def make_choice_parser(*choices: Any) -> Parser:
    def parse_choice(value: Any) -> Any:
        if value not in choices:
            raise ValueError(f"one of {format_list(choices)}")
        return choices[choices.index(value)]

    return parse_choice


def make_tuple_parser(parser: Parser, length: int | None = None) -> Parser:
    def parse_tuple(values: Any) -> tuple:
        if not isinstance(values, list | tuple) or len(values) != (length or len(values)):
            raise ValueError(f"a list of {length or 'several'} numbers")
        return tuple(map(parser, values))

    return parse_tuple


def parse_device(value: Any) -> str:
    if not re.fullmatch(r"auto|cpu|(cuda|xpu)(:\d+)?|mps(:0)?", str(value)):
        raise ValueError("auto, cpu, cuda[:N], xpu[:N] or mps")
    return str(value)


parse_bool = make_choice_parser(True, False)
parse_seed = make_int_parser(0, 2**32 - 1)
parse_positive = make_float_parser(lambda x: x > 0, "above 0")
parse_non_negative = make_float_parser(lambda x: x >= 0, "from 0 up")
parse_fraction = make_float_parser(lambda x: 0 <= x <= 1, "from 0 to 1")
parse_proper_fraction = make_float_parser(lambda x: 0 <= x < 1, "from 0 to below 1")
