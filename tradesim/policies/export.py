"""Exports a policy as one ONNX graph, from the env's observation to its action.

The no-trade band and continuous actions reuse the backtest's own functions, traced into graph nodes. Feature scaling,
the forecast, the layers and discrete actions are reimplemented here, and tests check that they match the policy.
"""

import json
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

import tradesim
from tradesim.market.feature_names import RISK_FACTORS
from tradesim.market.features import Layout
from tradesim.market.forecast import FACTORS_PER_TERM, Forecast
from tradesim.market.indicators import FEATURE_LIMIT
from tradesim.policies.band import action_score, count_listed, shares_to_targets
from tradesim.policies.encoders import CustomEncoder, Gru
from tradesim.policies.head import Head, HeadKind, continuous_target, size_in_bracket
from tradesim.policies.imported import OnnxModel
from tradesim.policies.models import LayeredModel
from tradesim.policies.onnx_nodes import Node
from tradesim.policies.policy import FORMAT_VERSION, METADATA_KEY, Policy
from tradesim.policies.portfolio import ObservationReader
from tradesim.policies.trunk import GRU_GATES

OPSET = 17
IR_VERSION = 8
INVERSE_STEPS = 30  # enough for full precision up to a condition number of ten million
# The keys of a policy's description that its ONNX file keeps.
EXPORTED_KEYS = ("algo", "features_version", "features", "account", "bar_ns", "settings", "seen")


class _Port(NamedTuple):
    """One of the graph's inputs or outputs."""

    node: Node
    shape: list[int | str]  # a string names an axis of any size
    element_type: int = TensorProto.FLOAT


_Ports = dict[str, _Port]


def to_onnx(policy: Policy) -> bytes:
    """Return the content of an ONNX file that decides as the policy does, from an env's unscaled observations."""
    model = policy.model
    if isinstance(model, OnnxModel):
        return _with_seen_dates(model.graph.content, policy)
    assert isinstance(model, LayeredModel)
    nodes: list[onnx.NodeProto] = []
    build = _build_portfolio if policy.layout.portfolio else _build_single
    inputs, outputs = build(policy, model, Node(nodes, "observation"))
    nodes += [helper.make_node("Identity", [port.node.name], [name]) for name, port in outputs.items()]
    graph = helper.make_graph(nodes, "policy", _describe(inputs), _describe(outputs))

    exported = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    exported.producer_name = "tradesim"
    exported.producer_version = tradesim.__version__
    helper.set_model_props(exported, _metadata(policy))
    return exported.SerializeToString()


def _build_single(policy: Policy, model: LayeredModel, observation: Node) -> tuple[_Ports, _Ports]:
    """Add the nodes of a policy for single symbols, and return the graph's inputs and outputs by name."""
    inputs = {"observation": _Port(observation, ["batch", len(policy.input_names)])}
    memory_outputs = {}
    observed = _preprocess(policy.layout, observation)
    layer_inputs = observed
    if isinstance(model.encoder, Gru):
        memory = Node(observation.nodes, "memory")
        next_memory = _update_gru(model.encoder, observed, memory)
        inputs["memory"] = _Port(memory, ["batch", policy.memory_size])
        memory_outputs["next_memory"] = _Port(next_memory, ["batch", policy.memory_size])
        layer_inputs = next_memory.concatenate(observed)

    head = policy.network.head
    scores = _scores(model, layer_inputs)
    position = observed[[head.position_index]].astype(np.float64)
    forecast = observed[[head.forecast_index]].astype(np.float64)
    if policy.settings.action_type == "discrete":
        action = _Port(_best_action(head, scores, position, forecast), ["batch"], TensorProto.INT64)
    else:
        target = continuous_target(head, scores, position, forecast).clip(head.low, head.high)
        action = _Port(target.astype(np.float32), ["batch", 1])
    return inputs, {"action": action, **memory_outputs}


def _build_portfolio(policy: Policy, model: LayeredModel, observation: Node) -> tuple[_Ports, _Ports]:
    """Add the nodes of a portfolio's policy, and return the graph's inputs and outputs by name."""
    reader = ObservationReader.of(policy.layout)
    observed = _preprocess(policy.layout, observation)
    listed = observed[reader.listed]
    own = observed[reader.inputs]
    total = (own * listed.reshape(0, 0, 1)).sum(1, keepdims=True)
    mean = total / count_listed(listed).reshape(0, 1, 1)
    mean_for_each_symbol = mean + 0 * own
    rows = mean_for_each_symbol.concatenate(own).reshape(-1, 2 * len(reader.inputs))

    head = policy.network.head
    scores = _scores(model, rows).op("Reshape", listed.op("Shape"))
    precise = observed.astype(np.float64)
    allocation = reader.allocation(policy.settings, precise, _invert)
    shares = allocation.next_shares(head.band, scores, precise[head.position_index], precise[head.forecast_index])
    targets = shares_to_targets(policy.settings, shares.astype(np.float32), listed)
    inputs = {"observation": _Port(observation, ["batch", "symbols", len(policy.input_names)])}
    return inputs, {"action": _Port(targets, ["batch", "symbols"])}


def _invert(matrices: Node) -> Node:
    """Return the inverse of I + M for each (factors, factors) matrix M, by Newton's iteration, since ONNX has none."""
    identity = np.eye(RISK_FACTORS)
    matrices = matrices + identity
    inverses = identity / abs(matrices).sum(-1, keepdims=True).sum(-2, keepdims=True)
    for _ in range(INVERSE_STEPS):
        inverses = 2 * inverses - inverses @ matrices @ inverses
    return inverses


def _preprocess(layout: Layout, observation: Node) -> Node:
    """Return the observation as the network sees it: with its features scaled, and any forecast at its end."""
    assert layout.scaling is not None
    account_size = len(layout.account + layout.risk)  # these values are not scaled
    mean = np.r_[np.tile(layout.scaling.mean, layout.window), np.zeros(account_size)]
    deviation = np.r_[np.tile(layout.scaling.deviation, layout.window), np.ones(account_size)]
    scaled = ((observation - mean) / deviation).clip(-FEATURE_LIMIT, FEATURE_LIMIT)
    if layout.forecast is None:
        return scaled
    return scaled.concatenate(_forecast(layout.forecast, scaled))


def _forecast(forecast: Forecast, scaled: Node) -> Node:
    """Return the ONNX node that computes the return forecast from `scaled` observations, with a last axis of size 1."""
    terms = forecast.terms
    if not terms.size:
        return 0 * scaled[[0]]
    first, second, third = (
        scaled[terms.inputs[:, factor]].clip(terms.low[:, factor], terms.high[:, factor])
        for factor in range(FACTORS_PER_TERM)
    )
    weighted_sum = (first * second * third).op("MatMul", forecast.weights[:, None])
    return weighted_sum.clip(-FEATURE_LIMIT, FEATURE_LIMIT)


def _update_gru(gru: Gru, observed: Node, memory: Node) -> Node:
    """Return the GRU's next memory, as `torch.nn.GRUCell` computes it."""
    from_input = observed.linear(*gru.input_layer)
    from_memory = memory.linear(*gru.memory_layer)
    reset_units, update_units, candidate_units = np.arange(GRU_GATES * gru.width).reshape(GRU_GATES, -1)
    reset = (from_input[reset_units] + from_memory[reset_units]).op("Sigmoid")
    update = (from_input[update_units] + from_memory[update_units]).op("Sigmoid")
    candidate = (from_input[candidate_units] + reset * from_memory[candidate_units]).op("Tanh")
    return candidate + update * (memory - candidate)


def _scores(model: LayeredModel, rows: Node) -> Node:
    """Add the nodes of the model's custom encoder, if any, and its MLP, and return their float64 outputs for `rows`."""
    values = rows
    if isinstance(model.encoder, CustomEncoder):
        values = _encode(model.encoder, rows).concatenate(rows)
    *hidden_layers, output_layer = model.layers
    for layer in hidden_layers:
        values = values.linear(*layer).op("Relu")
    return values.linear(*output_layer).astype(np.float64)


def _encode(encoder: CustomEncoder, rows: Node) -> Node:
    """Return the ONNX node that applies the user's encoder network to each observation in `rows`, one at a time.

    The encoder was traced on a batch of one, and may have that size built in.
    """
    body = onnx.compose.add_prefix(onnx.load_from_string(encoder.graph.content), "own/").graph
    for port, width in ((body.input[0], encoder.inputs), (body.output[0], encoder.width)):
        port.CopyFrom(helper.make_tensor_value_info(port.name, TensorProto.FLOAT, [1, width]))
    encoded = rows.reshape(-1, 1, encoder.inputs).op("Scan", body=body, num_scan_inputs=1)
    return encoded.reshape(-1, encoder.width)


def _best_action(head: Head, scores: Any, position: Any, forecast: Any) -> Node:
    """Return the ONNX node that picks the index of the best discrete action from the network's `scores`.

    First `head` may add scores for the size of the order from the current `position`, a bonus for keeping that
    position, and scores from trading the return `forecast`.
    """
    targets = head.positions.astype(np.float64)
    if head.bracket_width:
        brackets = np.arange(len(targets) - 1)
        sizes = abs(position - targets).reshape(0, 0, 1)
        traded = size_in_bracket(sizes, head.bracket_width * brackets, head.bracket_width)
        order_scores = (traded * scores[len(targets) + brackets].reshape(0, 1, -1)).sum(2)
        scores = scores[np.arange(len(targets))] + order_scores
    if head.kind == HeadKind.DISCRETE_FLAT:
        scores = 0 * scores + np.eye(len(targets))[head.flat_action]
    else:
        keeps_position = 1 - abs((position - targets).op("Sign"))
        scores = scores + head.hold_bias * keeps_position
    if head.kind == HeadKind.DISCRETE_WITH_RULE:
        rule_scores = action_score(targets, position, forecast, head.threshold, head.risk_aversion, head.rate)
        scores = scores + head.rule_weight * rule_scores
    return scores.op("ArgMax", axis=-1, keepdims=0)


def _describe(ports: _Ports) -> list[onnx.ValueInfoProto]:
    """Return the name, element type and shape of each of these graph inputs or outputs, as ONNX declares them."""
    return [helper.make_tensor_value_info(name, port.element_type, port.shape) for name, port in ports.items()]


def _metadata(policy: Policy) -> dict[str, str]:
    """Return the file's metadata: the names of its inputs, what its action means, and the policy's description."""
    _, stored = policy.parts()
    description = {key: value for key, value in stored.items() if key in EXPORTED_KEYS}
    description |= {"format_version": FORMAT_VERSION, "kind": OnnxModel.kind}
    return {
        "inputs": json.dumps(policy.input_names),
        "action": policy.settings.action_rule,
        METADATA_KEY: json.dumps(description),
    }


def _with_seen_dates(content: bytes, policy: Policy) -> bytes:
    """Return the ONNX file `content`, with its metadata listing the dates that `policy` was trained or selected on."""
    model = onnx.load_from_string(content)
    for entry in model.metadata_props:
        if entry.key == METADATA_KEY:
            description = json.loads(entry.value)
            description["seen"] = [period.plain() for period in policy.seen]
            entry.value = json.dumps(description)
    return model.SerializeToString()
