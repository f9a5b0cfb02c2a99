"""Counting the programs that XLA compiles."""

import contextlib

import jax


@contextlib.contextmanager
def count_compilations():
    """Yield a list that gets one entry for each program that is compiled or read from the disk cache."""
    events = []

    def record_event(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
