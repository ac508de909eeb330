"""Writes a policy as one ONNX graph, from the env's observation to its action. Tests hold it to `best_action`."""

import json
from functools import partialmethod
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import tradesim
from tradesim.engine.portfolio.weights import target_of_share
from tradesim.market.indicators import FEATURE_LIMIT
from tradesim.policies.encoders import CustomEncoder, Gru
from tradesim.policies.imported import Imported
from tradesim.policies.loading import METADATA
from tradesim.policies.models import BandedPerceptron, Perceptron
from tradesim.policies.network import Network, rule_score
from tradesim.policies.policy import FORMAT_VERSION, Policy

OPSET, IR_VERSION = 17, 8
DESCRIBED = ("algo", "features_version", "features", "account", "bar_ns", "settings", "seen")


class _Value:
    """A tensor in the graph. Arithmetic on it adds nodes, and numbers and arrays become constants of its type."""

    __array_ufunc__ = None  # so that an array's operators leave the work to these

    def __init__(self, nodes: list[onnx.NodeProto], name: str, dtype: type = np.float32) -> None:
        self.nodes, self.name, self.dtype = nodes, name, dtype

    def op(self, kind: str, *others: Any, reverse: bool = False, **attributes: Any) -> "_Value":
        names = [each.name if isinstance(each, _Value) else self._constant(each).name for each in (self, *others)]
        return self._node(kind, names[:: -1 if reverse else 1], **attributes)

    def _constant(self, value: Any, dtype: type | None = None) -> "_Value":
        return self._node("Constant", [], value=numpy_helper.from_array(np.array(value, dtype or self.dtype)))

    def _node(self, kind: str, inputs: list[str], **attributes: Any) -> "_Value":
        self.nodes.append(helper.make_node(kind, inputs, [name := f"{kind}_{len(self.nodes)}"], **attributes))
        return _Value(self.nodes, name, self.dtype)

    def __getitem__(self, places: Any) -> "_Value":
        """Along the last axis."""
        return self.op("Gather", self._constant(places, np.int64), axis=-1)

    def sum(self, axis: int) -> "_Value":
        return self.op("ReduceSum", self._constant([axis], np.int64))

    def clip(self, low: Any, high: Any) -> "_Value":
        return self.op("Max", low).op("Min", high)

    def cast(self, dtype: type) -> "_Value":
        return _Value(self.nodes, self.op("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).name, dtype)

    def join(self, other: "_Value") -> "_Value":
        return self.op("Concat", other, axis=-1)

    def shaped(self, *shape: int) -> "_Value":
        return self.op("Reshape", self._constant(shape, np.int64))

    def linear(self, weight: np.ndarray, bias: np.ndarray) -> "_Value":
        return self.op("MatMul", weight.T) + bias

    __add__ = __radd__ = partialmethod(op, "Add")
    __mul__ = __rmul__ = partialmethod(op, "Mul")
    __sub__, __rsub__ = partialmethod(op, "Sub"), partialmethod(op, "Sub", reverse=True)
    __truediv__, __rtruediv__ = partialmethod(op, "Div"), partialmethod(op, "Div", reverse=True)
    __abs__ = partialmethod(op, "Abs")


def input_names(policy: Policy) -> list[str]:
    return [name for name in policy.layout.observed if name != "forecast"]


def to_onnx(policy: Policy) -> bytes:
    if isinstance(model := policy.model, Imported):
        return _with_seen(model.graph.content, policy)
    assert isinstance(model, Perceptron | BandedPerceptron)
    layout, network, nodes = policy.layout, policy.network, list[onnx.NodeProto]()
    names, rows = input_names(policy), ["batch", *["symbols"] * layout.portfolio]
    inputs, outputs = [_described("observation", [*rows, len(names)])], {}

    values: Any = _as_trained(policy, _Value(nodes, "observation"))
    if layout.portfolio:
        listed = values[[network.listed_at]]
        count = listed.sum(1).op("Max", 1)
        values = ((values * listed).sum(1) / count + 0 * values).join(values).shaped(-1, 2 * len(layout.observed))
    if isinstance(model.encoder, Gru):
        inputs.append(_described("memory", ["batch", network.memory]))
        outputs["next_memory"] = memory = _remembered(model.encoder, values, _Value(nodes, "memory"))
        values = memory.join(values)
    elif isinstance(model.encoder, CustomEncoder):
        values = _encoded(model.encoder, values).join(values)

    position, forecast = (values[[at]].cast(np.float64) for at in (network.position_at, network.sizes[0] - 1))
    for depth, layer in enumerate(model.layers):
        values = (values.op("Relu") if depth else values).linear(*layer)
    action = _action(network, values.cast(np.float64), position, forecast)
    if layout.portfolio:
        shares = action.op("Reshape", listed.op("Shape")) * listed
        action = (shares * target_of_share(policy.settings, count)).clip(*policy.settings.weight_range).shaped(0, -1)

    shape = rows if layout.portfolio or network.held.size else [*rows, 1]
    results = [_described("action", shape, TensorProto.INT64 if network.held.size else TensorProto.FLOAT)]
    results += [_described(name, ["batch", network.memory]) for name in outputs]
    nodes += [
        helper.make_node("Identity", [value.name], [name]) for name, value in {"action": action, **outputs}.items()
    ]
    graph = helper.make_graph(nodes, "policy", inputs, results)
    made = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    made.producer_name, made.producer_version = "tradesim", tradesim.__version__
    about = {name: value for name, value in policy.parts()[1].items() if name in DESCRIBED}
    about |= {"format_version": FORMAT_VERSION, "kind": Imported.kind}
    metadata = {"inputs": json.dumps(names), "action": policy.settings.action_rule, METADATA: json.dumps(about)}
    helper.set_model_props(made, metadata)
    return made.SerializeToString()


def _with_seen(content: bytes, policy: Policy) -> bytes:
    """Return an exported graph again, with any dates that the policy has seen since it was imported."""
    model = onnx.load_from_string(content)
    for entry in model.metadata_props:
        if entry.key == METADATA:
            entry.value = json.dumps(json.loads(entry.value) | {"seen": [period.plain() for period in policy.seen]})
    return model.SerializeToString()


def _encoded(trunk: CustomEncoder, values: _Value) -> _Value:
    """Run the user's network on each row in turn. Its graph was traced on one row, and may have that size built in."""
    body = onnx.compose.add_prefix(onnx.load_from_string(trunk.graph.content), "own/").graph
    for put, width in ((body.input[0], trunk.inputs), (body.output[0], trunk.width)):
        put.CopyFrom(_described(put.name, [1, width]))
    return values.shaped(-1, 1, trunk.inputs).op("Scan", body=body, num_scan_inputs=1).shaped(-1, trunk.width)


def _described(name: str, shape: list[Any], kind: int = TensorProto.FLOAT) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, kind, shape)


def _as_trained(policy: Policy, observation: Any) -> Any:
    layout, account = policy.layout, len(policy.layout.account)
    assert layout.scaling is not None
    mean, deviation = (
        np.r_[np.tile(part, layout.window), [rest] * account] for rest, part in enumerate(layout.scaling)
    )
    values = ((observation - mean) / deviation).clip(-FEATURE_LIMIT, FEATURE_LIMIT)
    if layout.forecast is None:
        return values
    if layout.forecast.is_nothing:
        return values.join(0 * values[[0]])
    terms = layout.forecast.terms
    a, b, c = (values[terms.inputs[:, at]].clip(terms.low[:, at], terms.high[:, at]) for at in range(3))
    return values.join((a * b * c).op("MatMul", layout.forecast.weights[:, None]).clip(-FEATURE_LIMIT, FEATURE_LIMIT))


def _remembered(gru: Gru, values: Any, memory: Any) -> Any:
    seen, recalled = values.linear(*gru[:2]), memory.linear(*gru[2:])
    first, second, third = np.arange(3 * gru.width).reshape(3, -1)
    reset, kept = ((seen[gate] + recalled[gate]).op("Sigmoid") for gate in (first, second))
    new = (seen[third] + reset * recalled[third]).op("Tanh")
    return new + kept * (memory - new)


def _action(network: Network, scores: Any, position: Any, forecast: Any) -> Any:
    band, risk, low, high = network.band, network.risk, network.low, network.high
    if network.held.size:
        held = network.held.astype(float)
        scores = scores + network.hold_bias * (1 - abs((position - held).op("Sign")))
        if network.rule_weight:
            scores = scores + network.rule_weight * rule_score(held, position, forecast, band, risk)
        return scores.op("ArgMax", axis=-1, keepdims=0)
    target = (high - low) / 2 * scores
    if network.width >= 0:
        aim = scores + network.lean * forecast
        target = position.clip(aim - network.width, aim + network.width) * network.unit
    elif network.rule_weight:
        ruled = position.clip((forecast - band) / (2 * risk), (forecast + band) / (2 * risk))
        target = target + (ruled * network.unit).clip(low, high)
    else:
        target = target + (high + low) / 2
    return target.clip(low, high).cast(np.float32)
