"""A CPU runner whose steps finish late, so that the engine overlaps them as it does on a GPU.

Each step is computed when it is launched, in order, as on a CUDA stream. But the host learns that
it is done, and sees its tokens, only later.
"""

from collections import Counter

from engine.runner.startup import load_runner

# A step is asked this often before it is done. The engine launches the next one meanwhile.
POLLS = 3


def finishing_when(runner, is_finished):
    """Returns a `launch` for this runner, whose steps are done once `is_finished(step)` holds."""
    launch = runner.launch

    def launch_late(*arguments, **options):
        step = launch(*arguments, **options)
        step.done = lambda: is_finished(step)
        return step

    return launch_late


def load_late_runner(*arguments, load=load_runner, **options):
    """Stands in for `load_runner`. `overlapped` counts the steps that were launched early."""
    runner, polls = load(*arguments, **options), Counter()

    def is_finished(step):
        polls[step] += 1
        return polls[step] > POLLS and bool(polls.pop(step))

    launch = finishing_when(runner, is_finished)

    def launch_and_count(*arguments, **options):
        runner.overlapped += bool(polls)
        return launch(*arguments, **options)

    runner.launch, runner.max_steps_in_flight, runner.overlapped = launch_and_count, 2, 0
    return runner
