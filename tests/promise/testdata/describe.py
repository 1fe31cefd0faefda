"""Prints a line for each public name of the ringd on PYTHONPATH, and for each optional parameter."""

import dis
import inspect
import os
from inspect import Parameter

import ringd
import ringd.elastic


def is_public(name):
    return not name.startswith("_") or name in ("__enter__", "__exit__")


def describe_call(name, kind, function):
    required = []
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, p in enumerate(parameters):
        if p.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            required.append("*" if p.kind is Parameter.VAR_POSITIONAL else "**")
        elif p.default is Parameter.empty:
            required.append(p.name + "=" if p.kind is Parameter.KEYWORD_ONLY else p.name)
        else:
            place = "keyword" if p.kind is Parameter.KEYWORD_ONLY else f"position {position}"
            print(f"{name}({p.name}): {place}, default {p.default!r}")
    print(f"{name}: {kind}({', '.join(required)})")


def describe_class(name, cls):
    # Only ringd makes the objects of the other classes, so their constructors may change.
    if cls is ringd.elastic.DistributedDataParallel:
        describe_call(name, "class", cls)
    else:
        print(f"{name}: class")
    for base in cls.__mro__[:-1]:
        if base is not cls and is_public(base.__name__):
            print(f"{name} inherits {base.__name__}: base class")
        if base.__module__.partition(".")[0] != "ringd":
            continue
        for member in filter(is_public, vars(base)):
            describe(f"{name}.{member}", getattr(cls, member))
        if "__init__" in vars(base):
            for step in dis.get_instructions(base.__init__):
                if step.opname == "STORE_ATTR" and is_public(step.argval):
                    print(f"{name}.{step.argval}: attribute")


def describe(name, value):
    if inspect.isclass(value):
        describe_class(name, value)
    elif callable(value):
        describe_call(name, "function", value)
    else:
        print(f"{name}: attribute")


# The environment has a ringd of its own, which may be another checkout.
assert ringd.__file__.startswith(os.path.abspath(os.environ["PYTHONPATH"])), ringd.__file__
for module in ringd, ringd.elastic:
    for public in module.__all__:
        describe(f"{module.__name__}.{public}", getattr(module, public))
