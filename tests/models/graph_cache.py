"""A fixture that traces each ONNX graph once per session, because a trace takes seconds."""

import json

import pytest

from hrvrl_fast.models import export

_graphs = {}


@pytest.fixture(scope="package", autouse=True)
def cache_exported_graphs():
    export_graph = export.export_graph

    def export_cached(network, part, precision, **options):
        weight_sum = sum(parameter.sum().item() for parameter in network.parameters())
        key = json.dumps(network.spec.to_dict()), weight_sum, part, precision, *options
        if key not in _graphs:
            _graphs[key] = export_graph(network, part, precision, **options)
        return _graphs[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export, "export_graph", export_cached)
        yield
