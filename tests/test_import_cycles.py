"""No files of `shoal` import each other in a cycle. `make lint` runs this.

import-linter's `acyclic_siblings` contract would miss a cycle through a package's own `__init__.py`.
"""

import graphlib

import grimp

MUTUAL_TYPES = [
    ("shoal.ir.value", "shoal.ir.graph"),
    ("shoal.ir.value", "shoal.ir.op"),
    ("shoal.ir.op", "shoal.ir.graph"),
]
"""Imports for annotations alone: a value knows its graph and its op, and an op's rules take subgraphs."""


def imports(**options):
    graph = grimp.build_graph("shoal", cache_dir=None, **options)
    return {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}


def test_no_import_cycles():
    """Imports inside functions and under TYPE_CHECKING count too. A failure lists the cycle."""
    everywhere, at_run_time = imports(), imports(exclude_type_checking_imports=True)
    for importer, imported in MUTUAL_TYPES:
        assert imported not in at_run_time[importer]
        everywhere[importer].remove(imported)
    graphlib.TopologicalSorter(everywhere).prepare()
