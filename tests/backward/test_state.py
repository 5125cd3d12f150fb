"""The state machine against a plain reference, on random graphs and completion orders."""

import ast
import heapq
import weakref
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import aiograd as ag
from aiograd._backward import state as state_module
from aiograd._backward.sprint import Sprint
from aiograd._backward.state import PassState
from aiograd._graph.node import Node, next_order

DEVICES = [ag.device(name) for name in ("cpu", "cpu:1", "cpu:2")]


class Scale(Node):
    """Sends each edge its gradient times a weight; a weight of None sends None."""

    __slots__ = ("weights",)

    def _backward(self, grad, needs):
        return [None if grad is None or weight is None else grad * weight for weight in self.weights]


@st.composite
def graphs(draw):
    nodes = []
    for _ in range(draw(st.integers(1, 14))):
        edges = draw(st.lists(st.none() | st.sampled_from(nodes), max_size=4)) if nodes else []
        node = object.__new__(Scale)
        node._link(tuple(edges), (), np.dtype(float), draw(st.sampled_from(DEVICES)))
        node.weights = [draw(st.none() | st.integers(-3, 3)) for _ in edges]
        nodes.append(node)
        for _ in range(draw(st.sampled_from([0, 0, 700]))):  # so that the graph spans several shards
            next_order()
    roots = draw(st.lists(st.sampled_from(nodes), min_size=1, max_size=3))
    return nodes, roots, draw(st.none() | st.sets(st.sampled_from(nodes), min_size=1))


def reference(nodes, roots, wanted):
    """The gradient with which each node that must run is run."""

    def leads_to_wanted(node):
        return wanted is None or node in wanted or any(edge and leads_to_wanted(edge) for edge in node._edges)

    arrived = {}
    for root in roots:
        arrived.setdefault(root, []).append(1.0)
    totals = {}
    for node in reversed(nodes):
        if node in arrived and leads_to_wanted(node):
            defined = [grad for grad in arrived[node] if grad is not None]
            totals[node] = sum(defined) if defined else None
            for edge, grad in zip(node._edges, node._backward(totals[node], ())):
                arrived.setdefault(edge, []).append(grad)
    return totals


def drive(state, data, stop_after=None):
    """Take any legal step next: read an inbox, start a ready node, or finish a started one."""
    ran, started, steps = {}, [], 0
    while steps != stop_after:
        moves = [("read", here) for here in state.devices.values() if here.inbox]
        moves += [("start", here) for here in state.devices.values() if here.ready]
        moves += [("finish", entry) for entry in started]
        if not moves:
            break
        move, subject = moves[data.draw(st.integers(0, len(moves) - 1))]
        steps += 1
        if move == "read":
            state.receive(subject, *subject.inbox.popleft())
        elif move == "start":
            _, node, grad = heapq.heappop(subject.ready)
            assert node not in ran and node._out_device is subject.device
            assert not node._edges or all(node._order < other._order for _, other, _ in subject.ready)
            ran[node] = grad
            started.append((subject, node))
        else:
            started.remove(subject)
            here, node = subject
            needs = state.needs(node)
            state.deliver(here, node, needs, node._backward(ran[node], needs))
    return ran


def planned(roots, wanted, deterministic=False):
    state = PassState(roots[0]._out_device, wanted, deterministic=deterministic)
    list(state.plan(roots, [np.float64(1)] * len(roots)))
    return state


@settings(max_examples=250)
@given(graphs(), st.booleans(), st.data())
def test_every_completion_order_runs_the_needed_nodes_once_with_their_whole_gradient(graph, deterministic, data):
    nodes, roots, wanted = graph
    state = planned(roots, wanted, deterministic)
    expected = reference(nodes, roots, wanted)
    assert drive(state, data) == expected
    assert state.total == len(expected)
    assert not any(here.buffers for here in state.devices.values())


@settings(max_examples=150)
@given(graphs(), st.integers(0, 30), st.data())
def test_a_pass_stopped_at_any_step_has_run_nothing_wrong_and_lets_go_of_everything(graph, stop_after, data):
    nodes, roots, wanted = graph
    state, expected = planned(roots, wanted), reference(nodes, roots, wanted)
    ran = drive(state, data, stop_after)
    assert ran.items() <= expected.items()
    list(state.discard())
    assert not any(here.ready or here.inbox or here.buffers for here in state.devices.values())
    assert not any(map(state.awaits, nodes))
    assert drive(planned(roots, wanted), data) == expected


@settings(max_examples=60)
@given(graphs(), st.data())
def test_a_deterministic_pass_adds_in_one_order(graph, data):
    nodes, roots, wanted = graph
    rng = np.random.default_rng(0)
    for node in nodes:
        node.weights = list(rng.standard_normal(len(node.weights)) * 10.0 ** rng.integers(-8, 8, len(node.weights)))
    assert drive(planned(roots, wanted, True), data) == drive(planned(roots, wanted, True), data)


@settings(max_examples=250)
@given(graphs(), st.data())
def test_a_sprint_and_the_plan_that_takes_over_agree_with_the_reference(graph, data):
    nodes, roots, _ = graph
    for node in nodes:  # mostly one device and defined gradients, or few sprints would get far
        if data.draw(st.integers(0, 5)):
            node._out_device, node.weights = DEVICES[0], [weight or 1 for weight in node.weights]
    sprint, at_leaves = Sprint(DEVICES[0], roots, [np.float64(1)] * len(roots)), {}
    list(sprint.run(None, at_leaves.__setitem__))
    state = PassState(DEVICES[0])
    list(state.plan(*sprint.take_frontier()))
    rest, expected = drive(state, data), reference(nodes, roots, None)
    assert not rest.keys() & at_leaves.keys() and (rest | at_leaves).items() <= expected.items()
    assert all(node in rest or node in at_leaves for node in expected if not node._edges)


def test_a_finished_node_is_not_held():
    x = ag.tensor(1.0, requires_grad=True)
    root = (x * 2.0).grad_fn
    state, watched = planned([root], None), weakref.ref(root)
    state.receive(state.home, *state.home.inbox.popleft())
    heapq.heappop(state.home.ready)
    del root
    assert watched() is None


def test_the_state_machine_imports_no_io():
    tree = ast.parse(Path(state_module.__file__).read_text())
    modules = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    modules |= {name.name for node in ast.walk(tree) if isinstance(node, ast.Import) for name in node.names}
    assert not {module.split(".")[0] for module in modules} & {"asyncio", "threading", "time", "anyio"}
