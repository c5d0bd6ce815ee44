"""The shell's arithmetic on whole numbers."""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

from moeplan.launch.reading import unknown

_NAME = r"\b[A-Za-z_]\w*(?:\[[^]]*\])?"
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: int(a / b),
    ast.Mod: operator.mod,
    ast.Pow: lambda a, b: int(float(a) ** b),
    ast.LShift: lambda a, b: int(a * 2.0**b),
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.And: all,
    ast.Or: any,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def calculate(text: str, value_of: Callable[[str], str], assign: Callable[[str, str], None]) -> str:
    """The value of an expression whose `$` expansions have been made."""
    text = re.sub(r"^\s*(?:(\w+)\s*(\+|-)\2|(\+|-)\3(\w+))\s*$", r"\1\4 \2\3= 1", text)
    if assignment := re.fullmatch(r"\s*(\w+)\s*([-+*/]?)=(?!=)(.*)", text, re.DOTALL):
        name, sign, rest = assignment.groups()
        result = calculate(f"{name} {sign} ({rest})" if sign else rest, value_of, assign)
        assign(name, result)
        return result
    if unknown.is_known(text):
        text = re.sub(_NAME, lambda name: f"({value_of(name[0]) or 0})", text)
    if not unknown.is_known(text):
        return unknown.marks(text)
    text = re.sub(r"\b(10#)?0*(?=\d)", "", " ".join(text.split())).replace("&&", " and ").replace("||", " or ")
    text = re.sub(r"^([^?]*)\?([^:]*):(.*)$", r"(\2) if (\1) else (\3)", re.sub(r"!(?!=)", " not ", text))
    try:
        return str(_value(ast.parse(text.strip() or "0", mode="eval").body))
    except (SyntaxError, KeyError, ValueError, ArithmeticError, RecursionError, MemoryError):
        return unknown.opaque()


def _value(node: ast.expr) -> int:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            return int(_OPERATORS[type(sign)](_value(left), _value(right)))
        case ast.UnaryOp(prefix, operand):
            return int(_OPERATORS[type(prefix)](_value(operand)))
        case ast.BoolOp(joint, operands):
            return int(_OPERATORS[type(joint)](map(_value, operands)))
        case ast.IfExp(condition, then, otherwise):
            return _value(then if _value(condition) else otherwise)
    raise ValueError
