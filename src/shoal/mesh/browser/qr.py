"""What the terminal shows, so that a phone can join."""

from __future__ import annotations

import io
import sys
from collections.abc import Sequence

import segno

from shoal.mesh.transport.addresses import Address

_BORDER = 2


def invitation(addresses: Sequence[Address], token: str, *, encrypted: bool) -> str:
    """A browser sends no server the part of a URL after `#`, so that is where the token goes."""
    first, *others = addresses
    url = f"{'https' if encrypted else 'http'}://{first}/#{token}"
    lines = [
        "To join from a phone or a browser, scan this code or open the address below it:",
        qr_code(url),
        url,
    ]
    if others:
        lines.append(f"This machine is also at {', '.join(map(str, others))}: --listen chooses.")
    if first.is_loopback:
        lines.append("Only this machine can open it.")
    elif not encrypted:
        lines.append("Without --tls-cert, a browser's link is not encrypted.")
    return "\n".join(lines)


def qr_code(text: str) -> str:
    """Its light modules are the ink, as suits a dark terminal. Phones read it either way round."""
    code, drawn = segno.make_qr(text, error="L"), io.StringIO()
    code.terminal(drawn, border=_BORDER, compact=True)
    try:
        drawn.getvalue().encode(sys.stderr.encoding or "utf-8")
    except UnicodeError:
        return "\n".join(
            "".join("  " if x else "##" for x in row) for row in code.matrix_iter(border=_BORDER)
        )
    return drawn.getvalue().rstrip("\n")
