"""Stopping the driver's event loop with signals."""

import asyncio
import os
import signal

import pytest

from voxrl.orchestrator.signals import run_event_loop


def test_signal_cancels_after_deferred_block_and_allows_cleanup():
    events, original_handler = [], signal.getsignal(signal.SIGINT)

    async def run_steps(handler):
        await asyncio.sleep(0.3)  # until the handlers are installed
        try:
            with handler.defer_signals():
                os.kill(os.getpid(), signal.SIGINT)
                await asyncio.sleep(0.6)
                events.append("step")
            await asyncio.sleep(60)
        finally:
            await asyncio.sleep(0)
            events.append("checkpoint")

    with pytest.raises(KeyboardInterrupt):
        run_event_loop(run_steps)
    assert events == ["step", "checkpoint"]
    assert signal.getsignal(signal.SIGINT) is original_handler


def test_second_signal_interrupts_deferred_block():
    events = []

    async def run_step(handler):
        with handler.defer_signals():
            try:
                for _ in range(2):
                    await asyncio.sleep(0.5)
                    os.kill(os.getpid(), signal.SIGINT)
                await asyncio.sleep(60)
            except asyncio.CancelledError:
                events.append("cancelled")
                raise

    with pytest.raises(KeyboardInterrupt):
        run_event_loop(run_step)
    assert events == ["cancelled"]
