"""The likelihood of given continuations: for scoring one, and for classifying among several."""

import math

from jobs.engine.sampling import log_probabilities
from jobs.engine.scheduler import Sequence, common_length
from jobs.engine.survey import Floats
from jobs.errors import RowError
from jobs.llama.vocabulary import Tokens


class Scoring:
    """One pass over tokens, which scores every continuation that lies along it."""

    generated = 0

    def __init__(self, tokens: Tokens, start: int) -> None:
        self.sequence = Sequence(tokens, len(tokens), start - 1, start)
        self.error: str | None = None
        self.texts: dict[int, Tokens] = {}
        self.log_likelihoods: dict[int, float] = {}
        self._position = start

    @property
    def finished(self) -> bool:
        return self._position > len(self.sequence.tokens) or self.error is not None

    def read(self, logits: Floats) -> None:
        for row in logits:
            scores = log_probabilities(row)
            for index, text in self.texts.items():
                if self._position < len(text):
                    score = float(scores[text[self._position]])
                    self.log_likelihoods[index] = self.log_likelihoods.get(index, 0.0) + score
            self._position += 1
        self.sequence.first_output = self._position - 1


def passes_for(prompt: Tokens, texts: list[Tokens]) -> list[Scoring]:
    """The fewest passes that score each text, which is the prompt and one continuation."""
    # A continuation can merge with the prompt's last token, which is then scored too.
    start = min(common_length(prompt, text[:-1]) for text in texts)
    if start == 0:
        raise RowError("the prompt needs a token of its own before the continuation")
    passes: list[Scoring] = []
    for index, text in sorted(enumerate(texts), key=lambda item: -len(item[1])):
        needed = text[:-1]
        along = next((each for each in passes if each.sequence.tokens[: len(needed)] == needed), None)
        if along is None:
            passes.append(along := Scoring(needed, start))
        along.texts[index] = text
    return passes


def shares(passes: list[Scoring]) -> list[float]:
    """Each choice's share. One that begins a longer choice keeps only what does not go on to that one."""
    texts = {index: text for each in passes for index, text in each.texts.items()}
    scores = {index: score for each in passes for index, score in each.log_likelihoods.items()}
    best = max(scores.values())
    masses: dict[int, float] = {}
    for index in sorted(texts, key=lambda index: -len(texts[index])):
        text = texts[index]
        longer = (m for i, m in masses.items() if len(texts[i]) > len(text) and texts[i][: len(text)] == text)
        masses[index] = max(0.0, math.exp(scores[index] - best) - sum(longer))
    total = sum(masses.values())
    return [masses[index] / total for index in sorted(masses)]
