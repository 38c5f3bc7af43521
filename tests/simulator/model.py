"""A fake model whose tokens depend on what it reads through the block table."""

from dataclasses import replace
from types import SimpleNamespace

from seriatim.workers.protocol.scheduler_output import NULL_BLOCK, DraftCounts, ModelRunnerOutput, TokenRecord
from seriatim.workers.runner.sequence_states import SequenceState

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


def solo(choice, windows, weights=(0,), adapter=None):
    """A choice's records, worked out with no blocks, plans or indices.

    `weights` has those of each record. Its last also make the rest.
    """
    tokens = list(choice.prompt)
    params = choice.params
    length = len(choice.prompt)
    slots = {each: [[hash((each, adapter or 0, window or 0))] for window in windows] for each in weights}
    records = []
    for position in range(1, length + params.max_tokens):
        for own in (own for tables in slots.values() for own in tables):
            own.append(_slot(own[-1], tokens, position - 1, choice.images))
        if position < params.first_record(length):
            continue
        tables = slots[weights[min(len(records), len(weights) - 1)]]
        seen = [
            slot for own, window in zip(tables, windows, strict=True) for slot in own[1:][-(window or 0) :]
        ]
        token, logprob = _predict(seen, tokens, position, length, params, choice.noise)
        records.append(TokenRecord(token, logprob))
        if position >= length:
            tokens.append(token)
            if params.stops_at(token):
                return [*records[:-1], records[-1]._replace(finish="stop")]
    return [*records[:-1], *(last._replace(finish="length") for last in records[-1:])]


class _Seer:
    """A proposer that knows the answer, and gets a token in five wrong."""

    def __init__(self, new_seq, windows, weights):
        prompt = new_seq.tokens[: new_seq.prompt_len]
        params = replace(new_seq.params, prompt_logprobs=None)
        choice = SimpleNamespace(prompt=prompt, params=params, images=new_seq.images, noise=new_seq.choice)
        adapter = new_seq.adapter and int(new_seq.adapter[1])
        self._tokens = [*prompt, *(record.token_id for record in solo(choice, windows, [weights], adapter))]

    def propose(self, tokens, most):
        ahead = (self._tokens[len(tokens) :] + [0] * most)[:most]
        return [(token + (hash((len(tokens), i)) % 5 == 0)) % VOCAB for i, token in enumerate(ahead)]


class FakeRunner:
    def __init__(self, config, weights=0):
        self.config = config
        self.weights = weights
        self.states = {}
        self.cache = {}
        self.drafts = DraftCounts()
        self._proposers = {}
        self._adapters = {}  # By slot.

    def execute(self, plan):
        budget = self.config.max_num_batched_tokens
        windows = self.config.spec.table_windows
        require(sum(row.num_tokens for row in plan.rows) <= budget, "a plan is over the token budget")
        for a in plan.new_seqs:
            require(a.seq_index < self.config.max_num_seqs, "a sequence index is out of range")
            seq = SequenceState(
                a, a.params, list(a.tokens), a.num_computed, a.num_computed, a.next_record, None
            )
            self._proposers[a.seq_index] = self.config.speculation and _Seer(a, windows, self.weights)
            if a.adapter:
                require(a.adapter[0] < self.config.lora.num_slots, "an adapter's slot is out of range")
                self._adapters[a.adapter[0]] = int(a.adapter[1])
            self.states[a.seq_index] = seq, [[] for _ in windows]
        for row in plan.rows:
            seq, tables = self.states[row.seq_index]
            require((seq.new_seq.sequence, seq.new_seq.epoch) == row[1:3], "a row has lost its index")
            for table, new in zip(tables, row.new_blocks, strict=True):
                table += new
            seq.num_spare = row.num_spare
            for _ in range(row.num_slots):
                if not seq.finished:
                    self._step(seq, tables)
        results = tuple(self.states[row.seq_index][0].take_result() for row in plan.rows)
        return ModelRunnerOutput(plan.number, results, replace(self.drafts))

    def _step(self, seq, tables):
        """One position, and those of a draft, which write to the cache whether they are right or wrong."""
        room = seq.draft_room(self.config.speculation.num_tokens) if seq.num_spare else 0
        seq.draft = self._proposers[seq.new_seq.seq_index].propose(seq.tokens, room) if room else ()
        tokens = [*seq.tokens, *seq.draft]
        start = seq.num_computed
        seq.num_computed = seq.num_launched = start + 1
        self.drafts.num_drafted += len(seq.draft)
        for position in range(start, start + 1 + len(seq.draft)):
            self._store(seq.new_seq, tables, tokens, position)
        if seq.num_computed == seq.next_record:
            self._pick(seq, tables)
        while seq.accept_draft():
            self.drafts.num_accepted += 1
            self._pick(seq, tables)

    def _place(self, table, position):
        return (
            table[position // self.config.block_size] * self.config.block_size
            + position % self.config.block_size
        )

    def _store(self, new_seq, tables, tokens, position):
        for table, window in zip(tables, self.config.spec.table_windows, strict=True):
            index = position // self.config.block_size
            require(index < len(table) and table[index] != NULL_BLOCK, "a token has no block of its own")
            adapter = self._adapters[new_seq.adapter[0]] if new_seq.adapter else 0
            before = hash((self.weights, adapter, window or 0))
            if position and window == 1:  # It may read no earlier slot.
                for earlier in range(position):
                    before = _slot(before, tokens, earlier, new_seq.images)
            elif position:
                before = self.cache.get(self._place(table, position - 1), 0)
            self.cache[self._place(table, position)] = _slot(before, tokens, position, new_seq.images)

    def _pick(self, seq, tables):
        position = seq.num_computed
        new_seq = seq.new_seq
        if adapter := new_seq.adapter:
            require(self._adapters[adapter[0]] == int(adapter[1]), "a sequence has lost its adapter's slot")
        seen = [
            self.cache.get(self._place(table, each), 0)
            for table, window in zip(tables, self.config.spec.table_windows, strict=True)
            for each in range(position)[-(window or 0) :]
        ]
        context = seq.tokens, position, new_seq.prompt_len, seq.params, new_seq.choice
        seq.report(*_predict(seen, *context), None, ())
