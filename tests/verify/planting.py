"""Puts a fault into the product's own code, for the length of one test."""

import inspect
import textwrap


def put_fault(monkeypatch, function, old, new):
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(old) == 1, f"{function.__name__} has changed: update this fault"
    scope = {}
    exec(source.replace(old, new), function.__globals__, scope)
    monkeypatch.setattr(function, "__code__", scope[function.__name__].__code__)
