import time

from numadeck.protocol.events import Result

TIMEOUT_S = 120


def until(client, is_last):
    """The events up to and including the first that `is_last` accepts."""
    events, deadline = [], time.monotonic() + TIMEOUT_S
    while not events or not is_last(events[-1]):
        event = client.next_event(max(deadline - time.monotonic(), 0))
        assert event is not None, f"only {events[-5:]} came"
        events.append(event)
    return events


def until_a(client, kind):
    return until(client, lambda event: isinstance(event, kind))


def until_result(client, command_id):
    return until(client, lambda event: isinstance(event, Result) and event.id == command_id)


def only(events, kind):
    return [event for event in events if isinstance(event, kind)]
