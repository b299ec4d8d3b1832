"""A random head is almost never right, so tests bring their own drafts, as n-grams would."""

import numpy as np

from tests.support.oracle import oracle_logits


def spoil(right, correct, count):
    """`count` drafts, of which exactly the first `correct` are right."""
    drafts = (right + [3] * count)[:count]
    if correct < count:
        drafts[correct] = (drafts[correct] + 1) % 256
    return drafts


def verify_all(drafts):
    """Makes the number of drafts independent of their chances, and of the clock."""
    chances = drafts.acceptance.chances
    drafts.acceptance.chances = lambda req_indices: np.ones_like(chances(req_indices))
    drafts.budget.worth_drafting = lambda chances: True
    drafts.budget.lengths = lambda chances, drafting: (chances > 0).sum(axis=1).tolist()


def inject(engine, right_after, correct_counts):
    """Drafts from `right_after(sequence, n)`, right for as long as `correct_counts` says in turn.

    Those counts start after the tokens in flight, so more are right if some of those are rejected.
    """

    def guess(sequence, count):
        correct = sequence.num_output_placeholders + next(correct_counts)
        return spoil(right_after(sequence, min(correct + 1, count)), correct, count)

    engine.drafts.guess = guess
    verify_all(engine.drafts)


def inject_drafts(node, folder, correct_counts):
    """Greedy drafts from the oracle."""

    def right_after(sequence, count):
        tokens = sequence.tokens.tolist()
        for _ in range(count):
            tokens.append(int(oracle_logits(folder, tokens)[-1].argmax()))
        return tokens[len(sequence.tokens) :]

    inject(node.engine, right_after, correct_counts)


def inject_answers(node, answers, correct_counts):
    """Drafts from `answers[prompt, choice]`, which a run without speculation gave."""

    def right_after(sequence, count):
        answer = answers[tuple(sequence.tokens[: sequence.prompt_length]), sequence.choice]
        return answer[len(sequence.answer) :]

    inject(node.engine, right_after, correct_counts)


def watch_drafts(engine, note):
    """Calls `note(sequence, drafts, confidences)` after each step, for each answer that goes on."""
    observe = engine.drafts.observe

    def watched(step, result):
        sequences = dict.fromkeys(step.sequences[entry] for entry in step.plan.sampled)
        for run, sequence in enumerate(sequences):
            if sequence.req_index is not None:
                note(sequence, result.drafts[run], result.confidences and result.confidences[run])
        observe(step, result)

    engine.drafts.observe = watched
    verify_all(engine.drafts)


def had_room(sequence, drafts):
    """Whether the answer is long enough for all of them. MTP writes no row beyond its end."""
    return sequence.final_length - (len(sequence.tokens) - 1) >= len(drafts)
