"""The messages by which a draining worker asks another to take over a cached conversation.

They move no KV and promise nothing. The pages cross by ordinary fetches, so an Adopt is simply
repeated until it is answered.
"""

from typing import Annotated

from msgspec import Meta

from protocol.prefix import HASH_BYTES
from protocol.requests import Message

BlockHash = Annotated[bytes, Meta(min_length=HASH_BYTES, max_length=HASH_BYTES)]
MAX_POINTS = 2  # A next turn resumes after the last answer, or after the last prompt.
# After this share of a drain's grace, conversations move even if requests are still running.
URGENT_AFTER_SHARE = 0.75


class Adopt(Message, frozen=True, kw_only=True):
    """Asks a worker to fetch a conversation from `holder` into its cache."""

    holder: str
    block_hashes: Annotated[list[BlockHash], Meta(min_length=1)]
    # The holder can resume after each of these numbers of blocks. The largest comes first.
    points: Annotated[list[Annotated[int, Meta(ge=1)]], Meta(max_length=MAX_POINTS)]


class AdoptReply(Message, frozen=True, kw_only=True):
    """Ends an Adopt. A worker that has refused one is asked no more, unless it says so."""

    refusal: str = ""
    temporary: bool = False
