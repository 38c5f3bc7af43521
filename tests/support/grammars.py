"""Grammars over an alphabet of single bytes, with no model and no sandbox."""

import functools
import json
import random

import jsonschema
import numpy as np
import pytest
from referencing import Registry

from seriatim.cluster.grammar import jobs
from seriatim.cluster.grammar.constraint import Constraint
from seriatim.workers.grammar.engines import Tables
from seriatim.workers.grammar.matcher import GrammarFailure
from seriatim.workers.protocol.grammar import Alphabet
from tests.support.client import strict_json
from tests.support.on_ray import ROOT

_TROUBLE = set(b'"\\\t\n\x00 /u-.0')
_CLOSERS = b'"}]'


def shared_data(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the public data in {path.name} is not beside the checkout")
    return path.read_text()


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "t", "schema": schema}}}


def validate(text, schema):
    """Plain jsonschema is the judge, and none of our own code."""
    jsonschema.validators.validator_for(schema)(schema, registry=Registry()).validate(strict_json(text))


@functools.cache
def byte_tables():
    return Tables(Alphabet.of([bytes([byte]) for byte in range(256)], ()))


class Compiled:
    def __init__(self, source, kind="json", fixed_whitespace=False):
        as_text = source if kind in ("regex", "grammar") else json.dumps(source, ensure_ascii=False)
        self.constraint = Constraint(kind, as_text, fixed_whitespace)
        self.compiled = compiled = jobs.compile_constraint(byte_tables(), self.constraint)
        self.engine = compiled.engine
        self._grammar = byte_tables().load(compiled).start

    def accepts(self, text):
        matcher = self._grammar()
        try:
            for byte in text.encode():
                matcher.advance(byte)
        except GrammarFailure:
            return False
        return matcher.is_complete()

    def samples(self, count, seed=0, longest=1500):
        """Texts from a writer that favours awkward bytes, and later those that close. Some never end."""
        draw = random.Random(seed)
        texts = (self._write(draw, draw.choice([20, 100, 300]), longest) for _ in range(count))
        return [text for text in texts if text is not None]

    def _write(self, draw, patience, longest):
        matcher = self._grammar()
        written = bytearray()
        mask = np.empty(8, np.int32)
        while len(written) < longest:
            mask.fill(-1)
            matcher.narrow(mask)
            allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
            if matcher.is_complete() and (not allowed or draw.random() < 0.2):
                return written.decode(errors="replace")
            assert allowed, f"a dead end after {written}"
            if allowed != [32]:
                allowed = [byte for byte in allowed if byte > 32 or draw.random() < 0.3] or allowed
            favoured = _CLOSERS if draw.random() < len(written) / patience else _TROUBLE
            likely = [byte for byte in allowed if byte in favoured]
            written.append(draw.choice(likely if likely and draw.random() < 0.6 else allowed))
            matcher.advance(written[-1])
        return None
