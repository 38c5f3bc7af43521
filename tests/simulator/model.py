"""A fake model whose tokens depend on what it reads through the block table."""

from seriatim.workers.plan import NULL_BLOCK, PlanResult, TokenRecord
from seriatim.workers.seats import Seated

VOCAB = 13
IMAGE_TOKEN = VOCAB - 1


class Violation(Exception):
    pass


def require(condition, problem):
    if not condition:
        raise Violation(problem)


def _slot(before, tokens, position, images):
    """What real keys and values depend on: every token and image so far."""
    shown = [int(span.key) for span in images if span.start <= position < span.stop] if images else ()
    return hash((before, tokens[position], *shown))


def _predict(seen, tokens, position, prompt_len, params, noise):
    """The token at a position, and its logprob. The fake grammar follows the whole output."""
    draw = hash((*seen, noise, params.seed))
    token = tokens[position] if position < prompt_len else draw % VOCAB
    if params.grammar and position >= prompt_len:
        token = (token // 2 * 2 + sum(tokens[prompt_len:position]) % 2) % VOCAB
    return token, -(hash(tuple(seen)) % 1000) / 8


def solo(choice, windows, weights=0):
    """A choice's records, worked out with no blocks, plans or seats."""
    tokens, params, length = list(choice.prompt), choice.params, len(choice.prompt)
    slots, records = [[hash((weights, window or 0))] for window in windows], []
    for position in range(1, length + params.max_tokens):
        for own in slots:
            own.append(_slot(own[0] if len(own) == 1 else own[-1], tokens, position - 1, choice.images))
        if position < params.first_record(length):
            continue
        seen = [
            slot for own, window in zip(slots, windows, strict=True) for slot in own[1:][-(window or 0) :]
        ]
        token, logprob = _predict(seen, tokens, position, length, params, choice.noise)
        records.append(TokenRecord(token, logprob))
        if position >= length:
            tokens.append(token)
            if params.stops_at(token):
                return [*records[:-1], records[-1]._replace(finish="stop")]
    return [*records[:-1], *(last._replace(finish="length") for last in records[-1:])]


class FakeRunner:
    def __init__(self, config, weights=0):
        self.config, self.weights, self.seats, self.cache = config, weights, {}, {}

    def execute(self, plan):
        budget = self.config.max_num_batched_tokens
        require(sum(row.num_tokens for row in plan.rows) <= budget, "a plan is over the token budget")
        for a in plan.admissions:
            require(a.seat < self.config.max_num_seqs, "a seat is out of range")
            seated = Seated(a, a.params, list(a.tokens), a.num_computed, a.num_computed, a.next_record, None)
            self.seats[a.seat] = seated, [[] for _ in self.config.spec.table_windows]
        for row in plan.rows:
            seated, tables = self.seats[row.seat]
            require(
                (seated.admission.sequence, seated.admission.epoch) == row[1:3], "a row has lost its seat"
            )
            for table, new in zip(tables, row.new_blocks, strict=True):
                table += new
            for _ in range(row.num_slots):
                if not seated.finished:
                    self._compute_one(seated, tables)
        return PlanResult(plan.number, tuple(self.seats[row.seat][0].take_result() for row in plan.rows))

    def _compute_one(self, seated, tables):
        size, position, admission = self.config.block_size, seated.num_computed, seated.admission
        cache, seen = self.cache, []
        seated.num_computed += 1
        for table, window in zip(tables, self.config.spec.table_windows, strict=True):
            require(table[position // size] != NULL_BLOCK, "a token was written to the null block")
            before = hash((self.weights, window or 0))
            if position and window == 1:  # It may read no earlier slot.
                for earlier in range(position):
                    before = _slot(before, seated.tokens, earlier, admission.images)
            elif position:
                before = cache.get(table[(position - 1) // size] * size + (position - 1) % size, 0)
            cache[table[position // size] * size + position % size] = _slot(
                before, seated.tokens, position, admission.images
            )
            if seated.num_computed == seated.next_record:
                visible = range(position + 1)[-(window or 0) :]
                seen += [cache.get(table[each // size] * size + each % size, 0) for each in visible]
        if seen:
            context = seated.tokens, position + 1, admission.prompt_len, seated.params, admission.choice
            seated.report(*_predict(seen, *context), None, ())
