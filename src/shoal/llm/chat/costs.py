"""Checks that run ahead of the operations whose time or memory can far exceed the size of their operands.

Any other operation is cheap enough to run first and measure afterwards. A check gets the budget, then the
operation's subject and arguments.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sized
from typing import Any, TypeAlias

from shoal.llm.chat.budget import ITEM_SIZE, Budget

Check: TypeAlias = Callable[..., None]

_PRINTF_FIELD = re.compile(r"[%)][-+ #0]*+(\d*+)\.?(\d*+)")
_LONG_WORD = re.compile(r"\S{100,}|\s{100,}")
_PYTHON_STEP = 64
"""The character comparisons that take as long as a step of a regular expression or of a hash table."""
_LINE_BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"


def format_field(budget: Budget, spec: str) -> None:
    """For the width and precision of a field of `str.format`."""
    budget.check_size(ITEM_SIZE * len(spec))
    budget.check_size(sum(map(int, re.findall(r"\d+", spec))))


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _widest(budget: Budget, *args: Any, **kwargs: Any) -> int:
    """The longest padding that any argument could stand for, as a count or as the text itself."""
    values = (*args, *kwargs.values())
    return max((abs(each) if isinstance(each, int) else budget.size(each) for each in values), default=0)


def _multiply(budget: Budget, left: Any, right: Any) -> None:
    for items, count in ((left, right), (right, left)):
        if isinstance(items, Sized) and isinstance(count, int):
            budget.check_size(budget.size(items) * count)


def _power(budget: Budget, base: Any, exponent: Any) -> None:
    if isinstance(base, int) and isinstance(exponent, int):
        budget.check_bits((abs(base).bit_length() - 1) * exponent)


def _round(budget: Budget, value: Any, precision: Any = 0, method: Any = None) -> None:
    _power(budget, 10, _widest(budget, precision))


def _printf(budget: Budget, template: Any, values: Any) -> None:
    if not isinstance(template, str | bytes):
        return
    text = _text(template)
    budget.check_size(ITEM_SIZE * (text.count("%") + text.count(")")))
    size = sum(int(number or 0) for field in _PRINTF_FIELD.findall(text) for number in field)
    if isinstance(values, Mapping):
        size += text.count("%") * budget.size(values)
    elif isinstance(values, tuple) and "*" in text:
        size += sum(abs(each) for each in values if isinstance(each, int))
    budget.check_size(size)


def _remainder(budget: Budget, value: Any, num: Any = 2) -> None:
    """Tests such as `odd` apply `%` to their subject, which formats it if it is text."""
    _printf(budget, value, num)


def _format(budget: Budget, template: Any, /, *args: Any, **kwargs: Any) -> None:
    _printf(budget, str(template), kwargs or args)


def _pad(budget: Budget, subject: Any, *args: Any, **kwargs: Any) -> None:
    budget.check_size(_widest(budget, *args, **kwargs))


def _batch(budget: Budget, items: Any, linecount: Any, fill_with: Any = None) -> None:
    if fill_with is not None:
        budget.check_size(ITEM_SIZE * int(linecount))


def _pad_at(characters: str) -> Check:
    """For an operation that cuts or pads a text at each of these characters."""

    def check(budget: Budget, subject: Any, *args: Any, **kwargs: Any) -> None:
        places = 1 + sum(map(_text(subject).count, characters))
        budget.check_size(places * (ITEM_SIZE + _widest(budget, *args, **kwargs)))

    return check


def _split_words(budget: Budget, subject: Any) -> None:
    """For a filter that makes an object of each word or character."""
    budget.check_size(4 * budget.size(subject))


def _replace(budget: Budget, subject: Any, old: Any, new: Any, count: Any = None) -> None:
    places = _text(subject).count(_text(old))
    if isinstance(count, int) and count >= 0:
        places = min(places, count)
    budget.check_size(places * budget.size(new))


def _translate(budget: Budget, subject: Any, table: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(table, Mapping | list | tuple):
        entries = table.values() if isinstance(table, Mapping) else table
        budget.check_size(len(subject) * max(map(budget.size, entries), default=0))


def _join(budget: Budget, items: Sized, d: Any = "", attribute: Any = None) -> None:
    budget.check_size(len(items) * budget.size(d))


def _search(budget: Budget, subject: Any, needle: Any = None, *args: Any, **kwargs: Any) -> None:
    """Backward searches and `strip` may compare each character with the whole of their argument."""
    budget.check_time(budget.size(subject) * budget.size(kwargs.get("chars", needle) or ""))


def _split(budget: Budget, subject: Any, sep: Any = None, maxsplit: Any = -1) -> None:
    text = _text(subject)
    places = len(text) // 4 if sep is None else text.count(_text(sep))
    budget.check_size(ITEM_SIZE * (places if maxsplit < 0 else min(places, maxsplit)))


def _rsplit(budget: Budget, subject: Any, sep: Any = None, maxsplit: Any = -1) -> None:
    _search(budget, subject, sep)
    _split(budget, subject, sep, maxsplit)


def _sort(budget: Budget, items: Any, reverse: Any = 0, case_sensitive: Any = 0, attribute: Any = "") -> None:
    """Each of the attributes, which commas separate, makes a lower-case copy of what it names."""
    budget.check_size(budget.size(items) * str(attribute).count(","))


def _group(
    budget: Budget, items: Any, attribute: Any, default: Any = None, case_sensitive: Any = False
) -> None:
    budget.check_size(len(items) * budget.size(default))


def _to_json(
    budget: Budget,
    value: Any,
    ensure_ascii: Any = False,
    indent: Any = 0,
    separators: Any = (),
    sort_keys: Any = False,
) -> None:
    per_item = budget.depth(value) * _widest(budget, indent or 0) + budget.size("".join(separators or ()))
    budget.check_size(_widest(budget, indent) + budget.size(value) // ITEM_SIZE * per_item)


def _rewrite_words(budget: Budget, subject: Any, *args: Any, **kwargs: Any) -> None:
    """`wordwrap` and `urlize` are quadratic in a word's length, and can insert an argument at each word."""
    text, inserted = str(subject), [each for each in (*args, *kwargs.values()) if not isinstance(each, int)]
    budget.check_size(len(text) * (ITEM_SIZE + budget.size(inserted)))
    budget.check_time(_PYTHON_STEP * sum(len(word) ** 2 for word in _LONG_WORD.findall(text)))


def _strip_tags(budget: Budget, subject: Any) -> None:
    text = str(subject)
    budget.check_size(ITEM_SIZE * len(text))
    budget.check_time(text.count("<") * len(text))


def _pretty_print(budget: Budget, value: Any) -> None:
    """Each line is indented by the keys that lead to it, and each level is formatted afresh."""
    budget.check_size(budget.size(value) ** 2 // _PYTHON_STEP)


def _recode(budget: Budget, subject: Any, encoding: str = "utf-8", errors: str = "strict") -> None:
    if not encoding.lower().startswith(("utf", "ascii", "latin")):  # Punycode and IDNA are quadratic
        budget.check_time(ITEM_SIZE * _PYTHON_STEP * len(subject) ** 2)
    if errors == "namereplace":
        budget.check_size(ITEM_SIZE * len(subject))


def _hash_all(budget: Budget, /, *args: Any, **kwargs: Any) -> None:
    """Filling a dict or a set is quadratic if the keys' hashes collide."""
    for keys in args:
        if isinstance(keys, Sized) and not isinstance(keys, str):
            budget.check_time(ITEM_SIZE * len(keys) ** 2)


def _lorem_ipsum(budget: Budget, n: int = 5, html: Any = True, min: int = 20, max: int = 100) -> None:
    budget.check_size(ITEM_SIZE * n * (abs(min) + abs(max)))


def _format_time(budget: Budget, format: str) -> None:
    """Python's `strftime` allows its result 256 characters for each one of the format."""
    budget.check_size(256 * len(format))


OPERATORS: dict[str, Check] = {"*": _multiply, "**": _power, "%": _printf, "-": _hash_all}
TESTS: dict[str, Check] = dict.fromkeys(["divisibleby", "even", "odd"], _remainder)
GLOBALS: dict[str, Check] = {
    "dict": _hash_all,
    "lipsum": _lorem_ipsum,
    "namespace": _hash_all,
    "strftime_now": _format_time,
}
FILTERS: dict[str, Check] = {
    **dict.fromkeys(["title", "urlencode", "wordcount"], _split_words),
    **dict.fromkeys(["urlize", "wordwrap"], _rewrite_words),
    "batch": _batch,
    "center": _pad,
    "format": _format,
    "groupby": _group,
    "indent": _pad_at(_LINE_BREAKS),
    "join": _join,
    "pprint": _pretty_print,
    "replace": _replace,
    "round": _round,
    "sort": _sort,
    "striptags": _strip_tags,
    "tojson": _to_json,
    "trim": _search,
}
METHODS: dict[str, Check] = {
    **dict.fromkeys(["center", "ljust", "rjust", "to_bytes", "zfill"], _pad),
    **dict.fromkeys(["lstrip", "rfind", "rindex", "rpartition", "rstrip", "strip"], _search),
    **dict.fromkeys(["decode", "encode"], _recode),
    **dict.fromkeys(["fromkeys", "intersection", "issubset", "symmetric_difference", "union"], _hash_all),
    **dict.fromkeys(["striptags", "unescape"], _strip_tags),
    "expandtabs": _pad_at("\t"),
    "join": lambda budget, separator, items: _join(budget, items, separator),
    "replace": _replace,
    "rsplit": _rsplit,
    "split": _split,
    "splitlines": _pad_at(_LINE_BREAKS),
    "translate": _translate,
}
