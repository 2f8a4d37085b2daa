"""Showing a module in a notebook: a collapsible tree in plain HTML, which needs no script."""

import html

from burnjax.core.display import Part, parts_of
from burnjax.core.flatten import Node

# A notebook stores its outputs, so they stay small whatever the model.
_MAX_ROWS, _MAX_CHARACTERS = 300, 300
_OPEN_LEVELS = 2

# Colours are inherited, to suit a dark theme too. The styles are inline, since a notebook that is
# not trusted loses its style sheets.
_CODE = "background:none;color:inherit;padding:0;white-space:normal"
_INDENT = "margin-left:0.3em;padding-left:1em;border-left:1px solid #8886"
_OPEN = ' open=""'


def tree(module: Node) -> str:
    return _node("", parts_of(module), _MAX_ROWS, _OPEN_LEVELS)


def _node(label: str, part: Part, rows: int, open_levels: int) -> str:
    """Show a part, and at most `rows` of those within it."""
    title = (
        f"{_text(label)}{': ' * bool(label)}<b>{_text(part.kind)}</b>{_text(part.details)} "
        f'<span style="opacity:0.6;white-space:nowrap">{part.size}</span>'
    )
    if not part.parts:
        return _leaf(title)
    shown = part.parts[:rows]
    shares = _shares(rows - len(shown), [_rows_within(child) for _, child in shown])
    inner = [_node(*each, n, open_levels - 1) for each, n in zip(shown, shares, strict=True)]
    if left_out := len(part.parts) - len(shown):
        inner.append(_leaf(f"… {left_out:,} more: print the model to see all"))
    return (
        f"<details{_OPEN * (open_levels > 0)}>"
        f'<summary style="cursor:pointer;display:list-item">{_code(title)}</summary>'
        f'<div style="{_INDENT}">{"".join(inner)}</div></details>'
    )


def _rows_within(part: Part) -> int:
    return sum(1 + _rows_within(child) for _, child in part.parts)


def _shares(rows: int, wanted: list[int]) -> list[int]:
    """Share out rows: small parts stay whole, and of equal ones the first."""
    shares = [0] * len(wanted)
    for at in sorted(range(len(wanted)), key=wanted.__getitem__):
        shares[at] = min(wanted[at], rows)
        rows -= shares[at]
    return shares


def _leaf(title: str) -> str:
    return f'<div style="padding-left:1em">{_code(title)}</div>'


def _code(title: str) -> str:
    """MathJax leaves a `$` alone within `<code>`."""
    return f'<code style="{_CODE}">{title}</code>'


def _text(text: str) -> str:
    return html.escape(text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}…")
