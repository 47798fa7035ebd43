"""The URL and the QR code that the coordinator prints, with which a phone or a browser joins the mesh."""

from __future__ import annotations

import io
import sys
from collections.abc import Sequence

import segno

from shoal.mesh.transport.addresses import Address

_BORDER = 2


def join_url(address: Address, token: str, *, encrypted: bool) -> str:
    """The token goes in the URL's fragment, which a browser never sends to the server."""
    return f"{'https' if encrypted else 'http'}://{address}/#{token}"


def join_instructions(addresses: Sequence[Address], token: str, *, encrypted: bool) -> str:
    """Return the text that invites browsers."""
    first, *others = addresses
    url = join_url(first, token, encrypted=encrypted)
    heading = "To join from a phone or a browser, scan this code or open the address below it:"
    lines = [heading, qr_code(url), url]
    if others:
        lines.append(f"This machine is also at {', '.join(map(str, others))}: choose one with --listen.")
    if first.is_loopback:
        lines.append("Only this machine can open it.")
    elif not encrypted:
        lines.append("Without --tls-cert, a browser's link is not encrypted.")
    return "\n".join(lines)


def qr_code(text: str) -> str:
    """Draw a QR code in block characters, or in ASCII if standard error cannot encode those.

    The characters form the light modules, which suits a dark terminal. Phones read an inverted code too.
    """
    code, buffer = segno.make_qr(text, error="L"), io.StringIO()
    code.terminal(buffer, border=_BORDER, compact=True)
    try:
        buffer.getvalue().encode(sys.stderr.encoding or "utf-8")
    except UnicodeError:
        rows = code.matrix_iter(border=_BORDER)
        return "\n".join("".join("  " if dark else "##" for dark in row) for row in rows)
    return buffer.getvalue().rstrip("\n")
