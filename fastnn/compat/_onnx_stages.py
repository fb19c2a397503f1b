"""Cuts an ONNX graph at its LRN nodes, into stages that ONNX Runtime can run."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx
from onnx import helper

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


class Stage(NamedTuple):
    """Nodes for ONNX Runtime, and then the LRN nodes that can run after them."""

    nodes: list[onnx.NodeProto]
    inputs: list[str]
    outputs: list[str]
    lrns: list[onnx.NodeProto]


def is_lrn(node: onnx.NodeProto) -> bool:
    return node.op_type == "LRN" and node.domain in ("", "ai.onnx")


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and what the bodies of an If or a Loop take from outside."""
    yield from filter(None, node.input)
    for graph in (body for attribute in node.attribute for body in (attribute.g, *attribute.graphs)):
        own = {value.name for value in (*graph.input, *graph.initializer)} | {o for n in graph.node for o in n.output}
        used = [*(name for inner in graph.node for name in reads(inner)), *(value.name for value in graph.output)]
        yield from (name for name in used if name not in own)


def cut(graph: onnx.GraphProto, fed: set[str]) -> list[Stage]:
    """`fed` names the inputs that a caller may give. What depends on none of them is repeated in every stage that
    needs it, so that ONNX Runtime can still fold it into a constant."""
    nodes, ready = _in_order(graph), dict.fromkeys(fed, 0)  # by value: the first stage that can read it
    depths: dict[int, int] = {}
    for number, node in enumerate(nodes):
        waits = [ready[name] for name in reads(node) if name in ready]
        if waits or is_lrn(node) or node.op_type.startswith(_RANDOM) or any(a.HasField("g") for a in node.attribute):
            depths[number] = max(waits, default=0)
            ready |= dict.fromkeys(node.output, depths[number] + is_lrn(node))

    stages: list[Stage] = []
    wanted = {value.name for value in graph.output}
    for depth in reversed(range(max(ready.values(), default=0) + 1)):
        here = [node for number, node in enumerate(nodes) if depths.get(number) == depth]
        lrns = [node for node in here if is_lrn(node) and node.output[0] in wanted]
        wanted |= {node.input[0] for node in lrns}
        made = {name for node in here if not is_lrn(node) for name in node.output}
        outputs = sorted(name for name in wanted if name in made or name not in ready)
        needed = set(outputs)
        chosen: list[onnx.NodeProto] = []
        for number, node in reversed(list(enumerate(nodes))):
            if depths.get(number, depth) == depth and not is_lrn(node) and needed.intersection(node.output):
                chosen.insert(0, node)
                needed.update(reads(node))
        inputs = sorted(needed - {name for node in chosen for name in node.output})
        wanted = wanted - set(outputs) | {name for name in inputs if name in ready}
        stages.insert(0, Stage(chosen, inputs, outputs, lrns))
    return stages


def _in_order(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """ONNX Runtime takes nodes in any order, so this does too."""
    waiting, ordered = list(graph.node), []
    unmade = {name for node in waiting for name in node.output}
    while waiting:
        later = []
        for node in waiting:
            if unmade.intersection(reads(node)):
                later.append(node)
            else:
                ordered.append(node)
                unmade.difference_update(node.output)
        if len(later) == len(waiting):
            raise ValueError("the model's graph has a cycle")
        waiting = later
    return ordered


def model_of(stage: Stage, whole: onnx.ModelProto, types: dict[str, onnx.TypeProto]) -> onnx.ModelProto:
    """ONNX Runtime infers the types of the outputs."""
    graph = helper.make_graph(
        stage.nodes,
        whole.graph.name,
        [helper.make_value_info(name, types[name]) for name in stage.inputs if name in types],
        [helper.make_empty_tensor_value_info(name) for name in stage.outputs],
        [tensor for tensor in whole.graph.initializer if tensor.name in stage.inputs],
        sparse_initializer=[tensor for tensor in whole.graph.sparse_initializer if tensor.values.name in stage.inputs],
    )
    return helper.make_model(
        graph, opset_imports=whole.opset_import, ir_version=whole.ir_version, functions=whole.functions
    )


def parse_type(text: str, shape: list[Any] | None = None) -> onnx.TypeProto:
    """From ONNX Runtime's description, in which an unknown rank looks like a scalar."""
    kind, _, inner = text.removesuffix(")").partition("(")
    if kind == "tensor":
        return helper.make_tensor_type_proto(onnx.TensorProto.DataType.Value(inner.upper()), shape or None)
    if kind == "map":
        key, _, value = inner.partition(",")
        return helper.make_map_type_proto(onnx.TensorProto.DataType.Value(key.upper()), parse_type(value))
    return (helper.make_sequence_type_proto if kind == "seq" else helper.make_optional_type_proto)(parse_type(inner))
