"""Runs one job to its end, and decides its exit status.

The first reason to end the job fixes the status; later ones can only make the kill come sooner.

=====================  ===============================================  =================
Reason                 The ranks get                                    Status
=====================  ===============================================  =================
All ranks exit                                                          0, or rank 0's
A rank fails           SIGTERM, and SIGKILL after a second              that rank's
``Abort(n)``           SIGKILL                                          n
SIGINT, SIGTERM        that signal, and SIGKILL after the grace period  128 + signal, or 0
``--timeout``          the stall report, then as for a failure          124
SIGQUIT                the same                                         131
Output has no reader   as for a failure                                 141
=====================  ===============================================  =================

A deadlock, SIGUSR1 and ``--stall-after`` print the stall report too, and the job goes on.
"""

import signal
import time
from functools import partial
from typing import TYPE_CHECKING, Any

from aiompi.bootstrap.exit import ExceptionReport, exit_status
from aiompi.launch.failures import FailedRank, FailureReporter, list_ranks
from aiompi.launch.options import LaunchOptions
from aiompi.launch.output import OutputSink
from aiompi.launch.rank_table import RankTable
from aiompi.launch.reactor import Reactor

if TYPE_CHECKING:
    from aiompi.launch.output_files import OutputFile
    from aiompi.launch.stall import DeadlockFinder
    from aiompi.launch.telemetry import Telemetry

TIMED_OUT = 124
# These add up to less than the two seconds in which a failure ends the job.
CAUSE_TIME = 0.4
"""How long a secondary failure waits for its cause, and ranks get to end by themselves."""
FAILURE_GRACE = 1.0
READER_TIME = 1.0
"""How long a job that was told to stop waits for a reader that takes none of its output."""


class Supervisor:
    """One job, from the start of its ranks to the last of their output. Add them to ``ranks``."""

    def __init__(
        self,
        options: LaunchOptions,
        reactor: Reactor,
        files: "dict[tuple[int, str], OutputFile]",
        *,
        merged: bool,
    ) -> None:
        self._options = options
        self._reactor = reactor
        self._stdout = OutputSink(self._reactor, 1, self._on_output_error)
        self._stderr = (
            self._stdout if merged else OutputSink(self._reactor, 2, self._on_output_error)
        )
        self.ranks = RankTable(self._reactor, options, self._stdout, self._stderr, files, self)
        self._report = FailureReporter(self._stderr.say, in_full=options.on_failure == "continue")
        self._lost_hosts: set[str] = set()
        self._status: int | None = None
        self._interrupted_by: int | None = None
        self._failing = self._signalled = self._killed = False
        self._asking = self._output_wait_limited = self._reader_given_up = False
        self._ends_after_report = False
        self._asked_at = float("-inf")
        self._deadlocks: DeadlockFinder | None = None
        self._telemetry: Telemetry | None = None
        if options.stats or options.trace:
            from aiompi.launch import telemetry

            self._telemetry = telemetry.Telemetry(options, reactor, self._stderr.say)
        self._handle_signals()

    def run(self) -> int:
        """Run the job and return its exit status. No rank is left when this returns."""
        if self._options.timeout is not None:
            headline = f"timed out after {self._options.timeout:g} s"
            on_timeout = partial(self._end_stall, TIMED_OUT, headline)
            self._reactor.call_later(self._options.timeout, on_timeout)
        self._reactor.run_until(lambda: self.ranks.all_exited and not self._asking)
        sinks = (self._stdout, self._stderr)
        for sink in sinks:
            sink.close_pipes()
        self._report.finish()
        if self._telemetry is not None:
            self._telemetry.finish()
        if self._output_wait_limited:
            self._watch_reader()
        self._reactor.run_until(
            lambda: self._reader_given_up or all(sink.flushed for sink in sinks)
        )
        return self._final_status()

    def on_session(self) -> None:
        self._report.begin_session()

    def on_departure(self, rank: int, report: ExceptionReport) -> None:
        self._report.note_departure(rank, report)

    def on_gone(self) -> None:
        if self._deadlocks is not None:
            self._deadlocks.check_soon()

    def on_failure(self, failure: FailedRank) -> None:
        if self._telemetry is not None:
            self._telemetry.on_failure(failure)
        if self._killed or (self._signalled and _follows_from_signal(failure)):
            return
        self._report.add(failure)
        if self._options.on_failure == "continue" or self._ending:
            self._reactor.call_later(CAUSE_TIME, self._report.release)
        elif not self._failing:
            self._failing = self.ranks.kill_orphans = True
            self._reactor.call_later(CAUSE_TIME, self._terminate)

    def on_no_program(self, reason: str) -> None:
        if not self._killed:
            self._decide(2)
            self._stderr.say(f"aiompi: {reason}")
            self._kill()

    def on_host_lost(self, host: str, problem: str) -> None:
        if host not in self._lost_hosts:
            self._lost_hosts.add(host)
            self._stderr.say(f"aiompi: lost host {host}: {problem}")

    def on_abort(self, rank: int, status: int) -> None:
        if not self._killed:
            self._decide(exit_status(status))
            self._report.add_abort(rank, status)
            self._kill()

    def on_diagnostics(self, rank: int, message: dict[str, Any]) -> None:
        if message["kind"] == "stalled":
            self._on_long_wait(rank, time.monotonic() - self._options.stall_after)
        elif message["kind"] == "blocked":
            if self._deadlocks is None:
                from aiompi.launch import stall

                self._deadlocks = stall.DeadlockFinder(self._reactor, self.ranks, self._on_deadlock)
            self._deadlocks.take(rank, message)
        elif self._telemetry is not None:
            self._telemetry.take(rank, message)

    def _on_deadlock(self, ranks: set[int]) -> None:
        if not (self._ending or self._failing):
            whom = "one another" if len(ranks) > 1 else "itself"
            if not all(rank.inside for rank in self.ranks):
                whom += ", or for ranks that have left"
            verb = "wait" if len(ranks) > 1 else "waits"
            self._show_stall(f"deadlock: {list_ranks(sorted(ranks))} {verb} only for {whom}")

    def _on_long_wait(self, rank: int, since: float) -> None:
        if since < self._asked_at:
            return  # the last stall report already shows this wait
        if self._asking:
            self._reactor.call_later(CAUSE_TIME, partial(self._on_long_wait, rank, since))
        else:
            limit = self._options.stall_after
            self._show_stall(f"an operation of rank {rank} has waited for {limit:g} s")

    @property
    def _ending(self) -> bool:
        return self._status is not None or self._interrupted_by is not None

    def _decide(self, status: int) -> None:
        if not self._ending and not self._failing:
            self._status = status

    def _final_status(self) -> int:
        if self._status is not None:
            return self._status
        if self._failing and self._report.first is not None:
            return self._report.first.status
        failures = {rank.number: rank.failure for rank in self.ranks if rank.failure}
        if self._interrupted_by is not None and (failures or self._reader_given_up):
            return 128 + self._interrupted_by
        return failures[0].status if 0 in failures else 0

    def _handle_signals(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            self._reactor.on_signal(number, partial(self._on_interrupt, number))
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            self._reactor.on_signal(signal.SIGHUP, partial(self._on_interrupt, signal.SIGHUP))
        if signal.getsignal(signal.SIGQUIT) != signal.SIG_IGN:
            on_quit = partial(self._end_stall, 128 + signal.SIGQUIT, "ending the job on SIGQUIT")
            self._reactor.on_signal(signal.SIGQUIT, on_quit)
        self._reactor.on_signal(
            signal.SIGUSR1, partial(self._show_stall, "stall report on SIGUSR1")
        )
        if signal.getsignal(signal.SIGTSTP) != signal.SIG_IGN:
            self._reactor.on_signal(signal.SIGTSTP, self._on_suspend)

    def _on_interrupt(self, number: int) -> None:
        self._limit_output_wait()
        if self._ending or self._failing:
            if number == signal.SIGINT:
                self._kill()
            return
        self._interrupted_by = number
        self._signalled = self.ranks.kill_orphans = True
        for rank in self.ranks:
            if self._options.signal_to == "all" or rank.number == 0:
                if number == signal.SIGINT:
                    # As a terminal would: a rank inside `os.system` leaves it to the child.
                    rank.process.signal_group(signal.SIGINT)
                else:
                    rank.process.signal(signal.SIGTERM)
        self._reactor.call_later(self._options.grace, self._on_grace_over)

    def _on_grace_over(self) -> None:
        if late := [rank.number for rank in self.ranks if rank.running and not self._killed]:
            self._stderr.say(
                f"aiompi: killing {list_ranks(late)}, still running "
                f"{self._options.grace:g} s after the signal (--grace)"
            )
            self._kill()

    def _on_suspend(self) -> None:
        """Ctrl-Z reaches only the launcher, which stops the ranks for as long as it is stopped."""
        for rank in self.ranks:
            rank.process.signal_group(signal.SIGSTOP)
        signal.raise_signal(signal.SIGSTOP)
        for rank in self.ranks:
            rank.process.signal_group(signal.SIGCONT)

    def _end_stall(self, status: int, headline: str) -> None:
        """Say what each rank waits for, and then end the job."""
        if self._ending or self._failing:
            self._limit_output_wait()
            return
        self._decide(status)
        self._stderr.say(f"aiompi: {headline}")
        self._limit_output_wait()
        self._ends_after_report = True
        self._ask_for_waits()

    def _show_stall(self, headline: str) -> None:
        """Say what each rank waits for, and let the job go on."""
        if not (self._asking or self._killed or self.ranks.all_exited):
            self._stderr.say(f"aiompi: {headline}; the job goes on")
            self._ask_for_waits()

    def _ask_for_waits(self) -> None:
        from aiompi.launch.stall import report_stall  # rarely needed

        if not self._asking:
            self._asking, self._asked_at = True, time.monotonic()
            report_stall(self._reactor, self.ranks, self._on_stall_report)

    def _on_stall_report(self, text: str) -> None:
        self._asking = False
        self._stderr.say(text)
        if self._ends_after_report:
            self._terminate()

    def _on_output_error(self, error: OSError) -> None:
        if isinstance(error, BrokenPipeError):
            status = 128 + signal.SIGPIPE
        else:
            status = 1
            self._stderr.say(f"aiompi: can't write the job's output: {error.strerror}")
        # A job that is ending anyway keeps its grace period: Ctrl-C also ends `tee`.
        if not self._ending and not self._failing:
            self._decide(status)
            self._terminate()

    def _terminate(self) -> None:
        self._report.release()
        self._signalled = self.ranks.kill_orphans = True
        for rank in self.ranks:
            # One that has reported its failure is already exiting, perhaps in `atexit`.
            if rank.failure is None:
                rank.process.signal(signal.SIGTERM)
        self._reactor.call_later(min(FAILURE_GRACE, self._options.grace), self._kill)

    def _kill(self) -> None:
        self._killed = True
        for rank in self.ranks:
            rank.process.signal_group(signal.SIGKILL)
            rank.process.signal(signal.SIGKILL)

    def _limit_output_wait(self) -> None:
        """From now on, a stalled reader of the output doesn't keep the launcher alive."""
        if not self._output_wait_limited and self.ranks.all_exited:
            self._watch_reader()
        self._output_wait_limited = True

    def _watch_reader(self, written_before: int | None = None) -> None:
        written = self._stdout.written + self._stderr.written
        self._reader_given_up = written == written_before
        self._reactor.call_later(READER_TIME, partial(self._watch_reader, written))


def _follows_from_signal(failure: FailedRank) -> bool:
    """Whether this is just how a rank ends when the job is told to stop."""
    return failure.report.secondary or failure.status - 128 in (signal.SIGINT, signal.SIGTERM)
