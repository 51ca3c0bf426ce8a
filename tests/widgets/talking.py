"""Requests to a widget, as its page makes them."""

import json


def send(widget, kind, **more):
    widget._receive(None, json.loads(json.dumps({"kind": kind, **more})), None)


def choose(panel, **values):
    send(panel, "choose", values=panel._choice["values"] | values, token=repr(values))


def inspect(explorer, node, after=True, kernel=None):
    """Gives what the page is told of its kernel."""
    assert explorer.model
    send(explorer, "inspect", selection={"id": node, "role": "node", "name": node, "after": after, "kernel": kernel})
    explorer._inspector.lanes[0].wait()
    return explorer._kernel


def colours(explorer, by):
    """By the names of the nodes that have any."""
    assert explorer.model
    send(explorer, "colour", by=by)
    explorer._inspector.lanes[1].wait()
    pairs = zip(explorer._after["boxes"], explorer._colours["values"], strict=True)
    return {box.name: value for box, value in pairs if box.role == "node" and value is not None}
