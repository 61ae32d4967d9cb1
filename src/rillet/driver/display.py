"""How a model shows itself at a prompt and in a notebook. It reads only the signature, so no graph is ever built."""

from __future__ import annotations

import html

from rillet.driver.recipes.recipe import Facts, Signature
from rillet.support.text import printable

_MOST_SHOWN = 8
_WIDEST = 120


def as_text(signature: Signature) -> str:
    inputs, outputs = _listed(signature.inputs), _listed(signature.outputs)
    remark = f", {note}" if (note := _note(signature)) else ""
    line = f"<rillet.Model ({', '.join(inputs)}) -> ({', '.join(outputs)}){remark}>"
    if len(line) <= _WIDEST:
        return line
    rows = [*(f"  in  {tensor}" for tensor in inputs), *(f"  out {tensor}" for tensor in outputs)]
    return "\n".join([f"<rillet.Model{remark}", *rows]) + ">"


def as_html(signature: Signature) -> str:
    def row(*cells: object) -> str:
        return "<tr>" + "".join(f'<td style="text-align: left">{_literal(str(cell))}</td>' for cell in cells) + "</tr>"

    sides = ("input", signature.inputs), ("output", signature.outputs)
    rows = "".join(row(role, name, fact) for role, facts in sides for name, fact in facts.items())
    caption = _literal(", ".join(filter(None, ("rillet.Model", _note(signature)))))
    # The classes keep MathJax from reading a name with dollar signs as a formula.
    return f'<table class="tex2jax_ignore mathjax_ignore"><caption>{caption}</caption>{rows}</table>'


def _literal(text: str) -> str:
    return html.escape(printable(text))


def _listed(facts: Facts) -> list[str]:
    shown = [printable(f"{name}: [{fact}]") for name, fact in facts.items()]
    return shown if len(shown) <= _MOST_SHOWN + 1 else [*shown[:_MOST_SHOWN], f"and {len(shown) - _MOST_SHOWN} more"]


def _note(signature: Signature) -> str:
    if pulsing := signature.pulsing:
        delays = ", ".join(str(line.delay) for line in pulsing.outputs.values())
        return printable(f"pulsed along {pulsing.symbol} by {pulsing.size} with delay {delays}")
    return "" if signature.has_graph else "typed at its first call"
