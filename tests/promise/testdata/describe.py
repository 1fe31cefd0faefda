"""Prints facts about the public names of the ringd on PYTHONPATH, as JSON."""

import dis
import inspect
import json
import os
from inspect import Parameter

import ringd
import ringd.elastic

# Only ringd makes these, so their constructors may change.
HANDED_OUT = {"ringd.Comm", "ringd.Request"}
facts = {}


def is_public(name):
    return not name.startswith("_") or name in ("__enter__", "__exit__", "__iter__", "__len__", "__call__")


def describe_call(name, function):
    required = []
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, p in enumerate(parameters):
        if p.kind is Parameter.VAR_POSITIONAL:
            facts[f"{name}(*)"] = f"from position {position}"
        elif p.kind is Parameter.VAR_KEYWORD:
            facts[f"{name}(**)"] = "any keyword"
        else:
            if p.kind is not Parameter.KEYWORD_ONLY:
                facts[f"{name}({p.name})"] = f"position {position}"
            if p.kind is not Parameter.POSITIONAL_ONLY:
                facts[f"{name}({p.name}=)"] = "keyword"
            if p.default is Parameter.empty:
                required.append(p.name)
            else:
                facts[f"{name}({p.name}) default"] = repr(p.default)
    facts[f"{name} requires"] = " ".join(required)


def describe_class(name, cls):
    for base in reversed(cls.__mro__):
        if base not in (cls, object) and is_public(base.__name__):
            facts[f"{name} inherits {base.__name__}"] = "base class"
        if base.__module__.partition(".")[0] != "ringd":
            continue
        for member in filter(is_public, vars(base)):
            describe(f"{name}.{member}", getattr(cls, member))
        if "__init__" in vars(base):
            for step in dis.get_instructions(base.__init__):
                if step.opname == "STORE_ATTR" and is_public(step.argval):
                    facts[f"{name}.{step.argval}"] = "attribute"
            if name not in HANDED_OUT:
                describe_call(name, cls)


def describe(name, value):
    if inspect.isclass(value):
        facts[name] = "class"
        describe_class(name, value)
    elif callable(value):
        facts[name] = "function"
        describe_call(name, value)
    else:
        facts[name] = "attribute"


# The environment has a ringd of its own, which may be another checkout.
assert ringd.__file__.startswith(os.path.abspath(os.environ["PYTHONPATH"])), ringd.__file__
for module in ringd, ringd.elastic:
    for public in module.__all__:
        describe(f"{module.__name__}.{public}", getattr(module, public))
print(json.dumps(facts))
