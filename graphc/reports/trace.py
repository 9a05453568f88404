"""A profile as events in Chrome's trace format."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphc.activity import Activity
from graphc.execute import timing
from graphc.reports.description import Description
from graphc.reports.plan import Step

Event = dict[str, Any]


def events(
    label: str,
    activities: Sequence[Activity],
    calls: Sequence[timing.TimedCall],
    described: Description | None,
) -> list[Event]:
    found = [_event(each.doing, each.stage, each.start, each.seconds) for each in activities]
    for call in calls:
        assert described
        found.append(_event(label, "call", call.start, call.seconds))
        # Only durations are measured, so the steps are laid end to end, up to the call's end.
        _lay_out(described.plan.steps, described, call, call.start + call.seconds - call.in_steps, found)
    found.sort(key=lambda event: event["ts"])
    return [event | {"ts": event["ts"] - found[0]["ts"]} for event in found]


def _event(name: str, category: str, start: float, seconds: float, **facts: Any) -> Event:
    return {
        "name": name,
        "cat": category,
        "ph": "X",
        "ts": start * 1e6,
        "dur": seconds * 1e6,
        "pid": 1,
        "tid": 1,
        "args": facts,
    }


def _lay_out(
    steps: Sequence[Step],
    described: Description,
    call: timing.TimedCall,
    start: float,
    found: list[Event],
) -> float:
    """Returns when the last one ends."""
    for step in steps:
        own, inside = (
            call.steps.get(described.parts[step.number].key, timing.Sample()),
            list[Event](),
        )
        end = _lay_out(step.body, described, call, start, inside) + own.seconds
        if end > start:
            facts = {"step": step.number, "line": step.built_at, "flops": own.flops, "bytes": own.bytes}
            found += [_event(step.title, "step", start, end - start, **facts), *inside]
        start = end
    return start
