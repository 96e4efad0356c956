"""Which signals ask a run to stop."""

import signal

import pytest

from framework.system.signals import StopRequest


@pytest.mark.parametrize(
    ("handler", "received"), [(lambda *_: None, signal.SIGHUP), (signal.SIG_IGN, 0)]
)
def test_a_hangup_is_a_stop_request_unless_it_is_ignored_as_under_nohup(handler, received):
    previous = signal.signal(signal.SIGHUP, handler)
    try:
        with StopRequest() as stop:
            signal.raise_signal(signal.SIGHUP)
        assert stop.received == received
        assert signal.getsignal(signal.SIGHUP) == handler
    finally:
        signal.signal(signal.SIGHUP, previous)
