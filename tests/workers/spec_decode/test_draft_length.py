from seriatim.workers.spec_decode.draft_length import DraftLength


def drafted(lengths, tokens, count, guess):
    """How many tokens are drafted while the sequence grows by so many zeros."""
    total = 0
    end = len(tokens) + count
    while len(tokens) < end:
        if length := lengths.choose(tokens, 7):
            lengths.note(len(tokens), [guess] * length)
        total += length
        tokens += [0] * (1 + (0 if guess else length))
    return total


def test_drafting_stops_while_it_loses_and_comes_back_when_it_would_win():
    lengths = DraftLength(0.3)
    tokens = [0]
    assert drafted(lengths, tokens, 100, guess=0) > 80
    drafted(lengths, tokens, 100, guess=1)
    assert drafted(lengths, tokens, 1000, guess=1) <= 10
    drafted(lengths, tokens, 200, guess=0)
    assert drafted(lengths, tokens, 100, guess=0) > 70


def test_a_draft_that_costs_as_much_as_a_pass_is_never_made():
    assert drafted(DraftLength(1.1), [0], 300, guess=0) == 0
