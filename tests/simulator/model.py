"""A fake model whose tokens depend on what it reads through the block table."""

from dataclasses import replace
from types import SimpleNamespace

from seriatim.workers.protocol.scheduler_output import NULL_BLOCK, DraftCounts, PlanResult, TokenRecord
from seriatim.workers.runner.sequence_states import Seated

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


class _Seer:
    """A drafter that knows the answer, and gets a token in five wrong."""

    def __init__(self, admission, windows, weights):
        prompt, params = (
            admission.tokens[: admission.prompt_len],
            replace(admission.params, prompt_logprobs=None),
        )
        choice = SimpleNamespace(
            prompt=prompt, params=params, images=admission.images, noise=admission.choice
        )
        self._tokens = [*prompt, *(record.token_id for record in solo(choice, windows, weights))]

    def propose(self, tokens, most):
        ahead = (self._tokens[len(tokens) :] + [0] * most)[:most]
        return [(token + (hash((len(tokens), i)) % 5 == 0)) % VOCAB for i, token in enumerate(ahead)]


class FakeRunner:
    def __init__(self, config, weights=0):
        self.config, self.weights, self.seats, self.cache = config, weights, {}, {}
        self.drafts = DraftCounts()

    def execute(self, plan):
        budget, windows = self.config.max_num_batched_tokens, self.config.spec.table_windows
        require(sum(row.num_tokens for row in plan.rows) <= budget, "a plan is over the token budget")
        for a in plan.admissions:
            require(a.seat < self.config.max_num_seqs, "a seat is out of range")
            seated = Seated(a, a.params, list(a.tokens), a.num_computed, a.num_computed, a.next_record, None)
            seated.drafter = self.config.speculation and _Seer(a, windows, self.weights)
            self.seats[a.seat] = seated, [[] for _ in windows]
        for row in plan.rows:
            seated, tables = self.seats[row.seat]
            require(
                (seated.admission.sequence, seated.admission.epoch) == row[1:3], "a row has lost its seat"
            )
            for table, new in zip(tables, row.new_blocks, strict=True):
                table += new
            seated.num_spare = row.num_spare
            for _ in range(row.num_slots):
                if not seated.finished:
                    self._step(seated, tables)
        results = tuple(self.seats[row.seat][0].take_result() for row in plan.rows)
        return PlanResult(plan.number, results, replace(self.drafts))

    def _step(self, seated, tables):
        """One position, and those of a draft, which write to the cache whether they are right or wrong."""
        seated.draft = seated.guess(self.config.speculation.num_tokens) if seated.num_spare else ()
        tokens, start = [*seated.tokens, *seated.draft], seated.num_computed
        seated.num_computed = seated.num_launched = start + 1
        self.drafts.num_drafted += len(seated.draft)
        for position in range(start, start + 1 + len(seated.draft)):
            self._store(seated.admission, tables, tokens, position)
        if seated.num_computed == seated.next_record:
            self._pick(seated, tables)
        while seated.accept_draft():
            self.drafts.num_accepted += 1
            self._pick(seated, tables)

    def _place(self, table, position):
        return (
            table[position // self.config.block_size] * self.config.block_size
            + position % self.config.block_size
        )

    def _store(self, admission, tables, tokens, position):
        for table, window in zip(tables, self.config.spec.table_windows, strict=True):
            index = position // self.config.block_size
            require(index < len(table) and table[index] != NULL_BLOCK, "a token has no block of its own")
            before = hash((self.weights, window or 0))
            if position and window == 1:  # It may read no earlier slot.
                for earlier in range(position):
                    before = _slot(before, tokens, earlier, admission.images)
            elif position:
                before = self.cache.get(self._place(table, position - 1), 0)
            self.cache[self._place(table, position)] = _slot(before, tokens, position, admission.images)

    def _pick(self, seated, tables):
        position, admission = seated.num_computed, seated.admission
        seen = [
            self.cache.get(self._place(table, each), 0)
            for table, window in zip(tables, self.config.spec.table_windows, strict=True)
            for each in range(position)[-(window or 0) :]
        ]
        context = seated.tokens, position, admission.prompt_len, seated.params, admission.choice
        seated.report(*_predict(seen, *context), None, ())
