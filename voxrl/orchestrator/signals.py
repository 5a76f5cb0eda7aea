"""The driver's event loop, which SIGINT, SIGTERM and SIGHUP stop between steps."""

import asyncio
import logging
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

logger = logging.getLogger("voxrl")
_POLL_INTERVAL_SECONDS = 0.2  # the main thread runs signal handlers only while it is not blocked


class SignalHandler:
    """Cancels the driver's task on the first signal. A second one raises `KeyboardInterrupt`."""

    def __init__(self) -> None:
        self.task: asyncio.Task[Any] | None = None
        self.stop_message = "stopping"
        self._has_received_signal = self._is_deferring = self._has_pending_signal = False

    @contextmanager
    def install(self) -> Iterator[None]:
        """Handle the signals, if this is the main thread, and restore their handlers on exit."""
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                signal_numbers = [signal.SIGINT, signal.SIGTERM]
                if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # `nohup` ignores it
                    signal_numbers.append(signal.SIGHUP)
                for number in signal_numbers:
                    previous_handler = signal.signal(number, self._on_signal)
                    stack.callback(signal.signal, number, previous_handler or signal.SIG_DFL)
            yield

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Postpone the cancellation until the end of the block, which is in the driver's task."""
        self._is_deferring = True
        try:
            yield
        finally:
            self._is_deferring = False
            if self._has_pending_signal:
                self._cancel_task()

    def call_in_loop(self, callback: Callable[[], object]) -> None:
        """Schedule `callback` on the driver's event loop, unless that has closed."""
        assert self.task
        with suppress(RuntimeError):
            self.task.get_loop().call_soon_threadsafe(callback)

    def _on_signal(self, signal_number: int, _: object) -> None:
        if not self._has_received_signal:
            self._has_received_signal = True
            self.call_in_loop(self._request_stop)
        # A closing terminal sends SIGHUP twice, and the second must not interrupt the save.
        elif signal_number != signal.SIGHUP:
            raise KeyboardInterrupt

    def _request_stop(self) -> None:
        logger.warning("%s", self.stop_message)
        self._has_pending_signal = True
        if not self._is_deferring:
            self._cancel_task()

    def _cancel_task(self) -> None:
        assert self.task
        self._has_pending_signal = False
        self.task.cancel()


def run_event_loop[Result](main: Callable[[SignalHandler], Awaitable[Result]]) -> Result:
    """Return the result of `main`, or raise `KeyboardInterrupt` if a signal has cancelled it.

    The loop has its own thread, because the caller's may already run one, as in a notebook.
    """
    handler, has_task, future = SignalHandler(), threading.Event(), Future[Result]()

    async def run_main() -> Result:
        handler.task = asyncio.current_task()
        has_task.set()
        return await main(handler)

    def run_thread() -> None:
        try:
            future.set_result(asyncio.run(run_main()))
        except asyncio.CancelledError:
            future.set_exception(KeyboardInterrupt())
        except BaseException as error:  # re-raised in the calling thread
            future.set_exception(error)
        finally:
            has_task.set()

    thread = threading.Thread(target=run_thread, name="voxrl-driver", daemon=True)
    thread.start()
    try:
        has_task.wait()
        with handler.install():
            while not future.done():
                wait([future], _POLL_INTERVAL_SECONDS)
    finally:
        if not future.done():  # The caller is about to disconnect from Ray and unlock its files.
            has_task.wait()
            handler.call_in_loop(_cancel_all_tasks)
        thread.join()
    return future.result()


def _cancel_all_tasks() -> None:
    for task in asyncio.all_tasks():
        task.cancel()
