"""One generated reply: reads logits, and appends to its sequence until it ends."""

from array import array
from collections import Counter
from random import Random

import numpy as np
from numpy.typing import NDArray

from jobs.answer import Completion, Logprob, TopLogprob
from jobs.engine.grammar import Grammar, Mask
from jobs.engine.prompts import Prompt
from jobs.engine.reply import Reply
from jobs.engine.sampling import choose, choose_surveyed, log_probabilities, scope_of
from jobs.engine.scheduler import Sequence
from jobs.engine.survey import GREEDY, Floats, Scope, Survey, largest
from jobs.errors import RowError
from jobs.llama.vocabulary import Vocabulary
from jobs.request import Request

# llama.cpp's default window for `repeat_penalty`.
_REPEAT_WINDOW = 64


class Generation:
    def __init__(self, vocabulary: Vocabulary, request: Request, prompt: Prompt, sample: int) -> None:
        self._vocabulary = vocabulary
        self._sampling = sampling = request.sampling
        self._random = Random(f"{sampling.seed}/{sample}") if sampling.temperature else _UNUSED
        self._reply = Reply(sampling.stop, prompt.opening)
        self._opener = prompt.opener
        self._grammar = Grammar(vocabulary, request.constraint) if request.constraint else None
        self._logprobs: list[Logprob] | None = [] if sampling.logprobs or sampling.top_logprobs else None
        self._counts: Counter[int] | None = None
        if sampling.presence_penalty or sampling.frequency_penalty:
            self._counts = Counter()
        self._bias = _bias(vocabulary, request)
        self._scope = scope_of(sampling) if self._logprobs is None else None
        # For the next token alone.
        self._mask: Mask | None = None
        self._may_open = False
        # In free text the best token is nearly always allowed, so a greedy choice asks about that one first.
        self._asks_first = False

        self.generated = 0
        self.finish_reason: str | None = None
        self.error: str | None = None
        length = len(prompt.tokens)
        # The last token is chosen but never evaluated.
        capacity = length + sampling.max_tokens - 1
        self.sequence = Sequence(array("i", prompt.tokens), capacity, length - 1, length)
        self._feed_forced()

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    def prepare(self) -> Scope | None:
        """Comes before each reading. Given a scope, `read_surveyed` can take the place of `read`."""
        if not self._grammar or self._reply.reasoning_now or self._asks_first:
            return self._scope
        return self._scope if self._set_mask(self._grammar).forbids else None

    def read(self, logits: Floats) -> None:
        row = logits[-1]
        scores = None if self._logprobs is None else log_probabilities(row)
        self.adjust(row)
        token = self._choose(row)
        if scores is not None and token not in self._vocabulary.ends:
            self._record(scores, token)
        self._take(token)

    def read_surveyed(self, surveyed: Survey | None) -> None:
        """For logits that `adjust` has seen."""
        token, grammar = choose_surveyed(surveyed, self._sampling, self._random), self._grammar
        is_unchecked = self._asks_first and not self._mask
        if grammar and surveyed and is_unchecked and not grammar.allows(token):
            self._set_mask(grammar)
            self._forbid(surveyed.bounds)
            token = self._choose(surveyed.bounds)
        self._take(token)

    def completion(self) -> Completion:
        return Completion(self._reply.response, self.finish_reason, self._reply.reasoning, self._logprobs)

    def adjust(self, logits: Floats) -> None:
        sampling = self._sampling
        if self._bias:
            logits[self._bias[0]] += self._bias[1]
        if sampling.repeat_penalty != 1:
            recent = [token for token in set(self.sequence.tokens[-_REPEAT_WINDOW:]) if token >= 0]
            logits[recent] *= sampling.repeat_penalty ** -np.sign(logits[recent])
        if self._counts:
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[list(self._counts)] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        self._forbid(logits)

    def _set_mask(self, grammar: Grammar) -> Mask:
        mask = grammar.mask()
        self._may_open = self._reply.may_reason and not self.generated and not mask.allows(self._opener[0])
        self._mask = mask.plus(self._opener[0]) if self._may_open else mask
        self._asks_first = mask.is_wide and self._scope == GREEDY and not self._may_open
        return mask

    def _forbid(self, logits: Floats) -> None:
        if self._mask and self._mask.forbids:
            logits[self._mask.tokens] = -np.inf

    def _choose(self, logits: Floats) -> int:
        if self._mask and not self._mask.forbids:
            allowed = self._mask.tokens
            return int(allowed[choose(logits.take(allowed), self._sampling, self._random)])
        return choose(logits, self._sampling, self._random)

    def _take(self, token: int) -> None:
        tokens = [token]
        if self._grammar and (self._mask or self._asks_first):
            if self._may_open and token == self._opener[0]:
                tokens = list(self._opener)
            else:
                self._reply.may_reason = False
                if token not in self._vocabulary.ends:
                    self._grammar.consume(tokens)
        self._mask = None
        self._append(tokens)
        self._feed_forced()

    def _feed_forced(self) -> None:
        grammar = self._grammar
        if not grammar or self.finished or self._reply.reasoning_now or self._reply.may_reason:
            return
        # A forced token has no logits to take a log-probability from.
        if self._logprobs is None and (forced := grammar.forced()):
            forced = forced[: self._sampling.max_tokens - self.generated]
            grammar.consume(forced)
            self._append(forced)
        if not self.finished and grammar.complete:
            self._finish("stop")

    def _append(self, tokens: list[int]) -> None:
        vocabulary, reply = self._vocabulary, self._reply
        for token in tokens:
            self.generated += 1
            if token in vocabulary.ends:
                return self._finish("stop")
            reply.add(vocabulary.piece(token), token in vocabulary.control)
            if reply.stopped:
                return self._finish("stop")
            if self.generated == self._sampling.max_tokens:
                return self._finish("stop" if self._grammar and self._grammar.complete else "length")
            if self._counts is not None:
                self._counts[token] += 1
            self.sequence.tokens.append(token)
        self.sequence.first_output = len(self.sequence.tokens) - 1
        return None

    def _finish(self, reason: str) -> None:
        self.finish_reason = reason
        cause = f"max_tokens={self._sampling.max_tokens}" if reason == "length" else "the end of the reply"
        if self._reply.reasoning_now:
            self.error = f"{cause} came while the model was still reasoning"
        elif self._grammar and self._reply.stopped:
            self.error = "a stop string cut the response before it met its constraint"
        elif self._grammar and (reason == "length" or not self._grammar.satisfied):
            self.error = f"{cause} cut the response before it met its constraint"

    def _record(self, scores: Floats, token: int) -> None:
        text, count = self._vocabulary.text, self._sampling.top_logprobs
        best = largest(scores[None], count)[0].tolist() if count else []
        if self._logprobs is not None:
            rivals = [TopLogprob(text(rival), float(scores[rival])) for rival in best]
            self._logprobs.append(Logprob(text(token), float(scores[token]), rivals))


_UNUSED = Random(0)


def _bias(vocabulary: Vocabulary, request: Request) -> tuple[NDArray[np.intp], Floats] | None:
    bias = request.sampling.logit_bias
    if unknown := [token for token in bias if not 0 <= token < vocabulary.size]:
        raise RowError(f"logit_bias names token {unknown[0]}, but the model has {vocabulary.size} tokens")
    banned = [*vocabulary.suppressed, *(vocabulary.ends if request.sampling.ignore_eos else ())]
    bias = bias | dict.fromkeys(banned, -np.inf)
    return (np.array(list(bias)), np.array(list(bias.values()), np.float32)) if bias else None
