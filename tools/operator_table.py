"""Rewrite the tables of docs/reference/operators.md from the importers: `python -m tools.operator_table`."""

from collections import defaultdict
from pathlib import Path

from onnx import defs

from rillet.formats.onnx.blocks import has_body
from rillet.formats.onnx.registry import IMPORTERS

PAGE = Path(__file__).parents[1] / "docs/reference/operators.md"
MARKER = "<!-- The rest is written by `python -m tools.operator_table`. -->\n"
OLDEST_OPSET = 7


def standard_schemas() -> dict[str, list[defs.OpSchema]]:
    """Each operator's versions, from the one in force in the oldest opset."""
    history = defaultdict(list)
    for schema in sorted(defs.get_all_schemas_with_history(), key=lambda schema: schema.since_version):
        if not schema.domain:
            if schema.since_version <= OLDEST_OPSET:
                history[schema.name].clear()
            history[schema.name].append(schema)
    return dict(sorted(history.items()))


def _attributes(names: set[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def tables() -> str:
    schemas, rows, missing = standard_schemas(), [], []
    for name, versions in schemas.items():
        is_imported = all(IMPORTERS.find(name, schema.since_version) for schema in versions)
        if is_imported or all(map(has_body, versions)):
            opsets = ", ".join(str(schema.since_version) for schema in versions)
            attributes = _attributes({attribute for schema in versions for attribute in schema.attributes})
            rows.append(f"| {name} | {opsets} | {'importer' if is_imported else 'function body'} | {attributes} |")
        else:
            missing.append(name)
    others = [
        f"| {name} | {_attributes(set().union(*(importer.attributes for importer in importers)))} |"
        for name, importers in sorted(IMPORTERS.versions.items())
        if name not in schemas and not name.startswith("rillet.")  # those are private
    ]
    return "\n".join(
        [
            f"\n## The default domain\n\n{len(rows)} of {len(schemas)} operators. Refused: {', '.join(missing)}.\n",
            "| operator | versions | from | attributes |\n|---|---|---|---|",
            *rows,
            "\n## Other operators\n\n| operator | attributes |\n|---|---|",
            *others,
            "",
        ]
    )


def page() -> str:
    return PAGE.read_text().partition(MARKER)[0] + MARKER + tables()


if __name__ == "__main__":
    PAGE.write_text(page())
