"""Checks that run before those operations of a chat template whose cost can far exceed their inputs' size.

Any other operation is cheap enough to run first and measure afterwards. A check takes the budget, then the
same arguments as the operation, and raises if the operation would exceed a limit.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sized
from typing import Any, TypeAlias

from shoal.llm.chat.resource_limits import ITEM_SIZE, Budget

Check: TypeAlias = Callable[..., None]

_PRINTF_FIELD = re.compile(r"[%)][-+ #0]*+(\d*+)\.?(\d*+)")
_LONG_WORD = re.compile(r"\S{100,}|\s{100,}")
_PYTHON_STEP = 64
"""How many character comparisons take as long as one step of a regular expression or one hash table probe."""
_LINE_BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"


def format_field(budget: Budget, spec: str) -> None:
    """Check the width and precision of one field of `str.format`, before the field is formatted."""
    budget.check_size(ITEM_SIZE * len(spec))
    budget.check_size(sum(map(int, re.findall(r"\d+", spec))))


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _max_padding(budget: Budget, *args: Any, **kwargs: Any) -> int:
    """The longest padding that any argument could produce, whether it is a width or the fill text itself."""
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
    _power(budget, 10, _max_padding(budget, precision))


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
    """Check tests such as `odd`. They apply `%` to their value, which on a string is printf formatting."""
    _printf(budget, value, num)


def _format(budget: Budget, template: Any, /, *args: Any, **kwargs: Any) -> None:
    _printf(budget, str(template), kwargs or args)


def _pad(budget: Budget, subject: Any, *args: Any, **kwargs: Any) -> None:
    budget.check_size(_max_padding(budget, *args, **kwargs))


def _batch(budget: Budget, items: Any, linecount: Any, fill_with: Any = None) -> None:
    if fill_with is not None:
        budget.check_size(ITEM_SIZE * int(linecount))


def _pad_at(characters: str) -> Check:
    """Make the check for an operation that splits or pads a string at each occurrence of these characters."""

    def check(budget: Budget, subject: Any, *args: Any, **kwargs: Any) -> None:
        occurrences = 1 + sum(map(_text(subject).count, characters))
        budget.check_size(occurrences * (ITEM_SIZE + _max_padding(budget, *args, **kwargs)))

    return check


def _split_words(budget: Budget, subject: Any) -> None:
    """Check a filter that creates an object for each word or character of a string."""
    budget.check_size(4 * budget.size(subject))


def _replace(budget: Budget, subject: Any, old: Any, new: Any, count: Any = None) -> None:
    occurrences = _text(subject).count(_text(old))
    if isinstance(count, int) and count >= 0:
        occurrences = min(occurrences, count)
    budget.check_size(occurrences * budget.size(new))


def _translate(budget: Budget, subject: Any, table: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(table, Mapping | list | tuple):
        entries = table.values() if isinstance(table, Mapping) else table
        budget.check_size(len(subject) * max(map(budget.size, entries), default=0))


def _join(budget: Budget, items: Sized, d: Any = "", attribute: Any = None) -> None:
    budget.check_size(len(items) * budget.size(d))


def _search(budget: Budget, subject: Any, needle: Any = None, *args: Any, **kwargs: Any) -> None:
    """Check a backward search or a `strip`, which may compare each character with the whole argument."""
    budget.check_time(budget.size(subject) * budget.size(kwargs.get("chars", needle) or ""))


def _split(budget: Budget, subject: Any, sep: Any = None, maxsplit: Any = -1) -> None:
    text = _text(subject)
    occurrences = len(text) // 4 if sep is None else text.count(_text(sep))
    budget.check_size(ITEM_SIZE * (occurrences if maxsplit < 0 else min(occurrences, maxsplit)))


def _rsplit(budget: Budget, subject: Any, sep: Any = None, maxsplit: Any = -1) -> None:
    _search(budget, subject, sep)
    _split(budget, subject, sep, maxsplit)


def _sort(budget: Budget, items: Any, reverse: Any = 0, case_sensitive: Any = 0, attribute: Any = "") -> None:
    """Check the `sort` filter, which makes lower-case copies of the keys for each attribute it is given."""
    budget.check_size(budget.size(items) * str(attribute).count(","))


def _group(budget: Budget, items: Any, attribute: Any, default: Any = None, case_sensitive: Any = 0) -> None:
    budget.check_size(len(items) * budget.size(default))


def _to_json(
    budget: Budget, x: Any, ensure_ascii: Any = 0, indent: Any = 0, separators: Any = (), sort_keys: Any = 0
) -> None:
    per_item = budget.depth(x) * _max_padding(budget, indent or 0) + budget.size("".join(separators or ()))
    budget.check_size(_max_padding(budget, indent) + budget.size(x) // ITEM_SIZE * per_item)


def _rewrite_words(budget: Budget, subject: Any, *args: Any, **kwargs: Any) -> None:
    """Check `wordwrap` and `urlize`, which are quadratic in word length and may insert text at each word."""
    text, inserted = str(subject), [each for each in (*args, *kwargs.values()) if not isinstance(each, int)]
    budget.check_size(len(text) * (ITEM_SIZE + budget.size(inserted)))
    budget.check_time(_PYTHON_STEP * sum(len(word) ** 2 for word in _LONG_WORD.findall(text)))


def _strip_tags(budget: Budget, subject: Any) -> None:
    text = str(subject)
    budget.check_size(ITEM_SIZE * len(text))
    budget.check_time(text.count("<") * len(text))


def _pretty_print(budget: Budget, value: Any) -> None:
    """Check `pprint`, which can be quadratic: it indents lines by their keys, and reformats at each level."""
    budget.check_size(budget.size(value) ** 2 // _PYTHON_STEP)


def _recode(budget: Budget, subject: Any, encoding: str = "utf-8", errors: str = "strict") -> None:
    # Other codecs, such as Punycode and IDNA, can take time quadratic in the length of the text.
    if not encoding.lower().startswith(("utf", "ascii", "latin")):
        budget.check_time(ITEM_SIZE * _PYTHON_STEP * len(subject) ** 2)
    if errors == "namereplace":
        budget.check_size(ITEM_SIZE * len(subject))


def _hash_all(budget: Budget, /, *args: Any, **kwargs: Any) -> None:
    """Check the filling of a dict or a set, which takes quadratic time if the keys' hashes collide."""
    for keys in args:
        if isinstance(keys, Sized) and not isinstance(keys, str):
            budget.check_time(ITEM_SIZE * len(keys) ** 2)


def _lorem_ipsum(budget: Budget, n: int = 5, html: Any = True, min: int = 20, max: int = 100) -> None:
    budget.check_size(ITEM_SIZE * n * (abs(min) + abs(max)))


def _format_time(budget: Budget, format: str) -> None:
    """Check `strftime`, whose result Python allows to have 256 characters for each one of the format."""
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
