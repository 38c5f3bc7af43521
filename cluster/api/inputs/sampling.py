"""Turns a request's sampling fields into the choices that an engine runs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from seriatim.cluster.api.inputs.context import RequestContext
from seriatim.cluster.api.inputs.fields import MAX_CHOICES, GenerationRequest, SamplingFields
from seriatim.cluster.api.inputs.served_model import ServedModel
from seriatim.cluster.media.prompt import Tokens
from seriatim.cluster.protocol.errors import bad_field
from seriatim.cluster.protocol.request import Choice
from seriatim.cluster.text.parsers.config import Syntax
from seriatim.cluster.text.pipeline import TextOptions
from seriatim.workers.protocol.sampling_params import MAX_BAD_WORD_TOKENS, SamplingParams

_GREEDY_BELOW = 1e-5


@dataclass(frozen=True)
class Budget:
    """How many tokens to generate. A limit that the request did not set itself yields to the context."""

    tokens: int | None
    param: str | None = None

    @staticmethod
    def of(
        model: ServedModel, request: SamplingFields, max_tokens: int | None, param: str = "max_tokens"
    ) -> "Budget":
        """`max_tokens` is the value of the request's field `param`, which may be that field's default."""
        is_given = max_tokens is not None and param in request.model_fields_set
        if request.max_completion_tokens is not None and not (is_given and param == "max_output_tokens"):
            budget = Budget(request.max_completion_tokens, "max_completion_tokens")
        elif is_given:
            budget = Budget(max_tokens, param)
        else:
            return Budget(model.defaults.max_new_tokens or max_tokens)
        cap = model.defaults.max_new_tokens if model.defaults.caps_tokens else None
        return replace(budget, tokens=cap) if cap and cap < (budget.tokens or 0) else budget

    @property
    def required(self) -> int:
        """The room that the prompt has to leave."""
        return self.tokens if self.param and self.tokens is not None else 1


def text_options(
    model: ServedModel, request: GenerationRequest, constrained_by: str | None, syntax: Syntax | None
) -> TextOptions:
    stop = (request.stop,) if isinstance(request.stop, str) else tuple(request.stop)
    skips = request.skip_special_tokens
    skips = model.defaults.skip_special_tokens if skips is None else skips
    return TextOptions(stop, request.include_stop_str_in_output, skips, constrained_by, syntax)


def check_choice_count(request: GenerationRequest, num_prompts: int) -> None:
    if request.n * num_prompts > MAX_CHOICES:
        raise bad_field("prompt", f"{num_prompts} prompts with n={request.n} make over {MAX_CHOICES} choices")
    if request.best_of not in (None, request.n):
        raise bad_field("best_of", "is not supported unless it equals n", "unsupported_parameter")


def check_top_count(model: ServedModel, param: str, count: int | None) -> None:
    if count == -1 and model.max_logprobs < model.vocab_size:
        raise bad_field(param, "is -1, for the whole vocabulary, which needs the server's --max-logprobs -1")
    if count is not None and count > model.max_logprobs:
        raise bad_field(
            param, f"at most {model.max_logprobs} may be asked for, not {count} (see --max-logprobs)"
        )


def top_count(model: ServedModel, count: int | None) -> int | None:
    return model.vocab_size if count == -1 else count


def fit_prompt(
    model: ServedModel, request: GenerationRequest, budget: Budget, tokens: Tokens, param: str
) -> Tokens:
    """The prompt after any truncation, once it is known to fit the context beside its output."""
    limit = model.max_model_len
    wanted = budget.required
    if (keep := request.truncate_prompt_tokens) is not None:
        if keep == 0:
            raise bad_field("truncate_prompt_tokens", "must be at least 1, or -1 for as many as fit")
        reserved = wanted if budget.param else min(budget.tokens or limit, limit // 2)
        tokens = tokens.last(max(1, limit - reserved) if keep == -1 else keep)
    if not (ids := tokens.ids):
        raise bad_field(param, "has no tokens")
    if len(ids) + wanted > limit:
        raise bad_field(
            budget.param if budget.param and len(ids) < limit else param,
            f"this model's maximum context length is {limit} tokens, but the request needs "
            f"{len(ids) + wanted}: {len(ids)} in the prompt and {wanted} in the completion",
            "context_length_exceeded",
        )
    model.check_ids(param, (min(ids), max(ids)))
    if model.images and tokens.lacks_an_image(model.images.token):
        raise bad_field(param, "has a run of image tokens with no image; generate takes images in features")
    return tokens


def make_choices(
    model: ServedModel,
    request: GenerationRequest,
    context: RequestContext,
    budget: Budget,
    prompts: Sequence[Tokens],
    logprobs: int | None,
    prompt_logprobs: int | None,
) -> tuple[Choice, ...]:
    """n for each prompt, which samples as it would alone with its seed.

    A request's own seed is every prompt's. So is a drawn one, but a prompt's repeats get the next ones.
    """
    if request.logprob_token_ids and logprobs is None:
        raise bad_field("logprob_token_ids", "needs logprobs to be asked for")
    shared = replace(
        _params(model, request, context.origin.seed),
        logprobs=0 if request.logprob_token_ids else top_count(model, logprobs),
        prompt_logprobs=top_count(model, prompt_logprobs),
    )
    choices: list[Choice] = []
    repeats: Counter[tuple[int, ...]] = Counter()
    for tokens in prompts:
        prompt = tuple(tokens.ids)
        room = model.max_model_len - len(prompt)
        max_tokens = room if budget.tokens is None else min(room, budget.tokens)
        if request.min_tokens > max_tokens:
            raise bad_field(
                "min_tokens", f"is {request.min_tokens}, but at most {max_tokens} can be generated"
            )
        params = replace(shared, max_tokens=max_tokens, seed=shared.seed + repeats[prompt])
        first = Choice(prompt, params, images=tuple(span for span, _ in tokens.images))
        scored_by = None if prompt_logprobs is None else len(choices)
        other = replace(first, params=replace(params, prompt_logprobs=None), scored_by=scored_by)
        choices += [first, *(replace(other, noise=sample) for sample in range(1, request.n))]
        repeats[prompt] += request.seed is None
    return tuple(choices)


def _params(model: ServedModel, request: GenerationRequest, drawn_seed: int) -> SamplingParams:
    def given(name: str) -> float:
        value = getattr(request, name)
        return float(getattr(model.defaults, name) if value is None else value)

    for name in ("logit_bias", "allowed_token_ids", "stop_token_ids", "logprob_token_ids"):
        model.check_ids(name, getattr(request, name) or ())
    top_k = model.defaults.top_k if request.top_k is None else request.top_k
    params = SamplingParams(
        max_tokens=0,
        min_tokens=request.min_tokens,
        seed=drawn_seed if request.seed is None else request.seed,
        temperature=given("temperature") if given("temperature") >= _GREEDY_BELOW else 0.0,
        top_k=top_k if 0 < top_k < model.vocab_size else 0,
        top_p=given("top_p"),
        min_p=given("min_p"),
        repetition_penalty=given("repetition_penalty"),
        frequency_penalty=given("frequency_penalty"),
        presence_penalty=given("presence_penalty"),
        logit_bias=tuple(request.logit_bias.items()),
        allowed_token_ids=tuple(set(request.allowed_token_ids)) if request.allowed_token_ids else None,
        bad_words=_bad_words(model, request.bad_words),
        stop_token_ids=frozenset(request.stop_token_ids),
        eos_token_ids=model.eos_token_ids,
        ignore_eos=request.ignore_eos,
        vocab_limit=model.vocab_limit,
        logprob_token_ids=tuple(dict.fromkeys(request.logprob_token_ids)),
        routed_experts_from=request.routed_experts_prompt_start,
    )
    if params.allowed_token_ids:
        banned = {word[0] for word in params.bad_words if len(word) == 1}
        banned |= params.end_token_ids if params.min_tokens else set()
        if all(token in banned or token >= model.vocab_limit for token in params.allowed_token_ids):
            raise bad_field(
                "allowed_token_ids", "each is padding, or is ruled out by bad_words or min_tokens"
            )
    return params


def _bad_words(model: ServedModel, words: Sequence[str]) -> tuple[tuple[int, ...], ...]:
    """A word is spelt with different tokens at the start of a line and after a space."""
    encoded: set[tuple[int, ...]] = set()
    total = 0
    for word in words:
        for form in {word, word.lstrip(), " " + word.lstrip()} if word.strip() else {word}:
            ids = tuple(model.tokenizer.encode(form, add_special_tokens=False))
            if (total := total + len(ids)) > MAX_BAD_WORD_TOKENS:
                raise bad_field("bad_words", f"come to more than {MAX_BAD_WORD_TOKENS} tokens")
            if ids and max(ids) < model.vocab_size:
                encoded.add(ids)
    return tuple(sorted(encoded))
