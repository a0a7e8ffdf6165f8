"""A Jinja sandbox in which a template pays for its work from a `WorkBudget`.

Jinja's own sandbox keeps a template from Python's internals, but lets it run for ever. It has hooks
for calls and operators. Loops, comparisons and output have none, so charges for them are written
into the template's syntax tree.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from types import GeneratorType
from typing import Any

from jinja2 import Environment, Template, nodes
from jinja2.nodes import EvalContext
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lorgnette.inputs.template_work import (
    COPIED_PER_STEP,
    STEPS_PER_CALL,
    WorkBudget,
    copied_size,
)

# A compiled template is shared between threads, and Jinja's hooks take no argument of ours. While a
# template is being compiled this is unset, so Jinja fails to work out its constants in advance.
_budget: ContextVar[WorkBudget] = ContextVar("template_budget")

_NODES_PER_STEP = 16
# These filters and tests take the same time for any value. Templates use them on all the messages,
# once for each message.
_CONSTANT_TIME = frozenset({
    "boolean", "callable", "count", "d", "default", "defined", "false", "first", "iterable", "last",
    "length", "mapping", "none", "number", "sequence", "true", "undefined",
})  # fmt: skip
_JINJAS_OWN_KEYWORDS = ("_loop_vars", "_block_vars")


@contextmanager
def limited_work(max_characters: int) -> Iterator[None]:
    """A template of a `BoundedSandbox` can be rendered only in here."""
    token = _budget.set(WorkBudget(max_characters))
    try:
        yield
    finally:
        _budget.reset(token)


class BoundedSandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "-", "*", "/", "//", "%", "**"})

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        """`filters` are added to Jinja's own."""
        super().__init__(optimized=False, **options)
        del self.globals["lipsum"]  # It writes any amount of filler text in one call.
        self.filters.update(filters)
        for name, function in self.filters.items():
            if name not in _CONSTANT_TIME:
                self.filters[name] = _charging(name, function)
        for name, function in self.tests.items():
            # The filter called string prints its value, but the test only looks at its type.
            if name not in _CONSTANT_TIME and name != "string":
                self.tests[name] = _charging(name, function)
        self.filters.update(_steps=_pay_steps, _read=_pay_reading, _copied=_pay_copying)

    def compile_bounded(self, source: str) -> Template:
        tree = self.parse(source)
        _add_charges(tree)
        tree.set_environment(self)
        return self.from_string(tree)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        _budget.get().spend_on_operator(operator, left, right)
        return self.binop_table[operator](left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        budget.spend(STEPS_PER_CALL + len(args) + len(kwargs))
        if isinstance(function, Macro):  # Its body pays for what it does with the arguments.
            return super().call(context, function, *args, **kwargs)

        args = tuple(map(_listed, args))
        values = [*args, *(kwargs[key] for key in kwargs if key not in _JINJAS_OWN_KEYWORDS)]
        # The sandbox wraps the method str.format in a function.
        subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        if isinstance(subject, dict):  # Its methods never go through the values that it holds.
            subject = None
        budget.spend_on_call(getattr(function, "__name__", ""), [subject, *values])
        return _pay_copying(super().call(context, function, *args, **kwargs))


def _charging(name: str, function: Any) -> Callable[..., Any]:
    @wraps(function)
    def charged(*args: Any, **kwargs: Any) -> Any:
        args = tuple(map(_listed, args))
        kwargs = {key: _listed(value) for key, value in kwargs.items()}
        values = [arg for arg in args if not isinstance(arg, Context | EvalContext | Environment)]
        # The cost of replace depends on which argument is the old text, so that one comes first.
        values += [kwargs[key] for key in sorted(kwargs, key=lambda key: key != "old")]
        _budget.get().spend_on_call(name, values)
        return function(*args, **kwargs)

    return charged


def _listed(value: Any) -> Any:
    """Filters such as map return a generator, whose size is unknown until it has been read."""
    return list(value) if isinstance(value, GeneratorType) else value


def _pay_steps(steps: int) -> bool:
    _budget.get().spend(max(1, int(steps)))  # A template could call this filter itself.
    return True


def _pay_reading(value: Any) -> Any:
    _budget.get().read(value, COPIED_PER_STEP)
    return value


def _pay_copying(value: Any) -> Any:
    _budget.get().spend_on_size(copied_size(value), COPIED_PER_STEP)
    return value


def _add_charges(node: nodes.Node) -> int:
    """Rewrites a tree in place. Returns the number of nodes that it had."""
    count = 1 + sum(_add_charges(child) for child in node.iter_child_nodes())
    if isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock | nodes.Block):
        steps = nodes.Const(1 + count // _NODES_PER_STEP)
        node.body.insert(0, nodes.ExprStmt(_through("_steps", steps)))
        if isinstance(node, nodes.For) and node.test is not None:
            # An item that the loop's condition rejects never reaches the body.
            node.test = nodes.And(_through("_steps", steps), node.test)
    elif isinstance(node, nodes.TemplateData):
        count += _NODES_PER_STEP * len(node.data) // COPIED_PER_STEP
    elif isinstance(node, nodes.Output | nodes.Concat):
        node.nodes = [_read(child) for child in node.nodes]
    elif isinstance(node, nodes.Compare | nodes.Operand):
        node.expr = _read(node.expr)
    elif isinstance(node, nodes.Pair):
        node.key = _read(node.key)
    elif isinstance(node, nodes.Getitem):
        if isinstance(node.arg, nodes.Slice):
            node.node = _through("_copied", node.node)
        else:
            node.arg = _read(node.arg)
    return count


def _read(node: nodes.Expr) -> nodes.Expr:
    """Charges for an expression's value, unless that is too short to matter or is paid for."""
    is_short = isinstance(node, nodes.Const) and copied_size(node.value) < COPIED_PER_STEP
    if is_short or isinstance(node, nodes.TemplateData):
        return node
    return _through("_read", node)


def _through(filter_name: str, node: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, filter_name, [], [], None, None, lineno=node.lineno or 1)
