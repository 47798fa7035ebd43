"""Terminals in llguidance's Lark dialect.

Its lexer takes the longest match and never backtracks. So optional white space belongs to the terminal after
it, and text that runs up to a marker is a `lazy` rule, which ends at its first match.
"""

from __future__ import annotations

import json

from llguidance import regex_to_lark

ANY_TEXT = "(?s:.*)"


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, '')}/" if pattern else ""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""
