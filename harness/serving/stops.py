"""Does a server end an answer where training did, and nowhere else?"""

from collections import Counter

from harness.evaluation.reference import Prompt, Reference
from harness.serving.model import NotGiven
from harness.serving.openai import OpenAIServer

_MOST_TRIED = 32


def stop_fault(
    server: OpenAIServer, reference: Reference, prompt: Prompt, notes: list[str]
) -> str | None:
    endings = {row.tokens[-1] for row in reference.rows}.intersection(reference.stops)
    for token in sorted(endings or reference.stops):
        if server.stops_at(token, prompt):
            continue
        if not server.shows_tokens:
            raise NotGiven(f"it goes on after the token {token}, or it ignores logit_bias")
        return f"it goes on after the token {token}, which ends an answer"
    answers = (row.tokens[row.places[0].context :] for row in reference.rows)
    inside = Counter(token for answer in answers for token in {*answer} - {*reference.stops})
    tried, refused = sorted(inside, key=lambda token: (-inside[token], token))[:_MOST_TRIED], 0
    for token in tried:
        try:
            if server.stops_at(token, prompt):
                return f"it stops at the token {token}, inside an answer"
        except NotGiven:  # it could not parse half a character, or half a tool call
            refused += 1
    if refused * 2 > len(tried):
        raise NotGiven("it refused to write most of the answers' tokens")
    if refused:
        notes.append(
            f"it refused to write {refused} of {len(tried)} tokens, so it may stop at them"
        )
    return None
