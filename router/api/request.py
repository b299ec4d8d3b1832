"""What the router's core is asked to generate, whichever dialect the request came in."""

from array import array
from dataclasses import dataclass, field

from router.api.schema import GenerationBody
from router.text.conversation import Constraint, Conversation


@dataclass
class InferenceRequest:
    """Either a conversation, or the plain prompts of a completion, and how to answer."""

    options: GenerationBody  # The core reads only the fields that every dialect has.
    conversation: Conversation | None = None
    prompts: "list[str | array[int]]" = field(default_factory=list)
    constraint: Constraint | None = None  # This is for the prompts. A conversation has its own.
    add_special_tokens: bool = False
    n: int = 1
    stop: list[str] = field(default_factory=list)  # These add to the stop strings of `options`.
    max_tokens: int | None = None
    max_tokens_field: str = "max_tokens"  # Errors give it this name.
    default_max_tokens: int | None = None  # None leaves the rest of the context to the answer.
    # If this is set, a max_tokens that does not fit the context is lowered instead of refused.
    clamp_max_tokens: bool = False
    logprobs: int | None = None  # This and the next count alternatives. None reports no logprobs.
    prompt_logprobs: int | None = None
    echo: bool = False
    tenant_salt: str = ""  # The route sets this, from the API key.

    @property
    def cache_salt(self) -> str:
        return self.tenant_salt + self.options.cache_salt

    @property
    def priority(self) -> int:
        return self.options.priority if isinstance(self.options.priority, int) else 0

    @property
    def needs_grammar(self) -> bool:
        return self.conversation.needs_grammar if self.conversation else bool(self.constraint)

    @property
    def prompt_field(self) -> str:
        return "messages" if self.conversation else "prompt"

    @property
    def stop_strings(self) -> list[str]:
        stop = self.options.stop
        return self.stop + ([stop] if isinstance(stop, str) else stop)
