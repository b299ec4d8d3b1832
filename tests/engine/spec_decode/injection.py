"""A random head is almost never right, so tests bring their own drafts."""

from tests.support.oracle import oracle_logits


def spoil(right, correct, count):
    """`count` drafts, of which exactly the first `correct` are right."""
    drafts = (right + [3] * count)[:count]
    if correct < count:
        drafts[correct] = (drafts[correct] + 1) % 256
    return drafts


def verify_all(drafts):
    """Makes the number of drafts independent of their confidence, and of the clock."""
    drafts.budget.lengths = lambda confidences: list(map(len, confidences))


def _inject(drafts, propose):
    drafts.propose = propose
    verify_all(drafts)


def inject_drafts(node, folder, correct_counts):
    """Greedy drafts from the oracle, right for as long as `correct_counts` says in turn."""
    count = node.engine.runner.speculative_tokens

    def propose(sequence, from_head):
        tokens, correct = sequence.tokens[:], next(correct_counts)
        for _ in range(min(correct + 1, count)):
            tokens.append(int(oracle_logits(folder, tokens)[-1].argmax()))
        return spoil(tokens[len(sequence.tokens) :], correct, count)

    _inject(node.engine.drafts, propose)


def inject_answers(node, answers, correct_counts):
    """Drafts from `answers[prompt, choice]`, which a run without speculation gave."""
    count = node.engine.runner.speculative_tokens

    def propose(sequence, from_head):
        answer = answers[tuple(sequence.tokens[: sequence.prompt_length]), sequence.choice]
        return spoil(answer[len(sequence.answer) :], next(correct_counts), count)

    _inject(node.engine.drafts, propose)
