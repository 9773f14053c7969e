"""Made-up conversations, to fill the chat with."""

from collections.abc import Iterable

from numadeck.records.conversation import Conversation, Reply, Turn
from numadeck.settings.sampling import Sampling


def conversation_of(said: Iterable[tuple[str, str]], title: str = "") -> Conversation:
    """Each prompt with its reply."""
    conversation, parent = Conversation(title=title), ""
    for prompt, text in said:
        reply = Reply("made up", "", {}, Sampling(), text=text, ending="stop")
        conversation.turns.append(turn := Turn(prompt, reply, parent=parent))
        parent = turn.id
    return conversation
