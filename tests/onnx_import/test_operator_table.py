"""The importers against the standard's schemas, and the page that lists them."""

from rillet.formats.onnx.registry import IMPORTERS
from tools import operator_table


def test_the_page_is_current():
    assert operator_table.PAGE.read_text() == operator_table.page(), "run: python -m tools.operator_table"


def test_importers_take_every_attribute_and_input_of_every_version():
    for name, versions in operator_table.standard_schemas().items():
        for schema in versions:
            if importer := IMPORTERS.find(name, schema.since_version):
                where = f"{name} of opset {schema.since_version}"
                assert schema.attributes.keys() <= importer.attributes.keys(), where
                assert schema.max_input <= importer.most_inputs, where
