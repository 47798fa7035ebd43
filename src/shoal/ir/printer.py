"""The text form of a graph."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shoal.ir.graph import Graph
    from shoal.ir.value import Value


def graph_text(graph: Graph) -> str:
    """One line per declaration, node and result, with subgraphs indented under their node."""
    names: dict[Value, str] = {value: _quoted(name) for name, value in graph.sources.items()}
    lines = [
        f"{role} {names[value]}: {value.type}"
        + (f" = {graph.defaults[name]}" if name in graph.defaults else "")
        for role, table in (("input", graph.inputs), ("param", graph.params), ("state", graph.states))
        for name, value in table.items()
    ]
    lines += [f"require {requirement}" for requirement in graph.requirements]
    declared = len(names)
    for node in graph.nodes:
        for value in node.outputs:
            names[value] = f"%{len(names) - declared}"
        bodies = {key: body for key, body in node.op.attributes.items() if isinstance(body, type(graph))}
        arguments = [names.get(value, "?") for value in node.inputs]
        arguments += [f"{key}={item!r}" for key, item in node.op.attributes.items() if key not in bodies]
        results = ", ".join(f"{names[value]}: {value.type}" for value in node.outputs)
        lines.append(f"{results} = {node.op.name}({', '.join(arguments)})")
        lines += [f"  {line}" for key, body in bodies.items() for line in f"{key} = {body}".splitlines()]
    for role, table in (("update", graph.updates), ("output", graph.outputs)):
        lines += [f"{role} {_quoted(name)} = {names.get(value, '?')}" for name, value in table.items()]
    return "\n".join([f"graph {_quoted(graph.name)} {{", *(f"  {line}" for line in lines), "}"])


def _quoted(name: str) -> str:
    return name if name.replace(".", "_").isidentifier() else repr(name)
