"""Picks the parser that reads a model's formats."""

from seriatim.cluster.text.parsers.config import Syntax
from seriatim.cluster.text.parsers.harmony import HarmonyParser
from seriatim.cluster.text.parsers.json_calls import JsonCallParser
from seriatim.cluster.text.parsers.literal_calls import LiteralCallParser
from seriatim.cluster.text.parsers.notations import Literals, Parameters
from seriatim.cluster.text.parsers.parameter_calls import ParameterCallParser
from seriatim.cluster.text.parsers.parser import Parser


def make_parser(syntax: Syntax, unprinted: frozenset[str]) -> Parser:
    if syntax.parsers.is_harmony:
        return HarmonyParser(syntax, unprinted)
    call = syntax.parsers.calls.call
    if call and isinstance(call.notation, Parameters):
        return ParameterCallParser(syntax, unprinted, call, call.notation)
    if call and isinstance(call.notation, Literals):
        return LiteralCallParser(syntax, unprinted, call, call.notation)
    return JsonCallParser(syntax, unprinted)
