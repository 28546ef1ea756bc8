"""Follows pytest from one test or fixture to the next, and fails those that cannot replay."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Generator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from continuum.errors import InvalidRequest
from continuum.integrations.hook import runs
from continuum.integrations.pytest import places
from continuum.integrations.pytest.recorder import OF_FUNCTIONS, Owner, Recorder
from continuum.masks import masks_of

_OWNER, _HAS_PASSED = pytest.StashKey[Owner](), pytest.StashKey[bool]()
_IN_A_CHILD = "another process made a model call, and only those of pytest's own can be replayed"
_ADVICE = "To record what is missing, run pytest --continuum=record."


def _masks(config: pytest.Config) -> tuple[str, ...]:
    flags = getattr(config.option, "continuum_mask", None) or getattr(
        config.known_args_namespace, "continuum_mask", None
    )
    try:
        masks = masks_of([*config.getini("continuum_mask"), *(flags or ())])
    except InvalidRequest as error:
        raise pytest.UsageError(f"continuum: {error}") from None
    return masks.names if masks else ()


class Plugin:
    def __init__(self, config: pytest.Config, mode: str) -> None:
        self._config, self._totals = config, Counter[str]()
        self._recorder = Recorder(mode, _masks(config))
        self._children: Path | None = None
        """The folder in which the processes that tests start count their calls."""
        self._num_refused = 0
        self._ending = ExitStack()
        config.add_cleanup(self._ending.close)
        self._ending.enter_context(self._recorder.hooked())

    def _new_folder(self) -> str:
        folder = tempfile.TemporaryDirectory(prefix="continuum-", ignore_cleanup_errors=True)
        return self._ending.enter_context(folder)

    @cached_property
    def _scratch(self) -> str:
        shared = getattr(self._config, "workerinput", {}).get("continuum_scratch")
        return shared or self._new_folder()

    @pytest.hookimpl(trylast=True)  # after xdist has started its workers
    def pytest_sessionstart(self) -> None:
        if not self._recorder.replays():
            self._recorder.scratch = Path(self._scratch)
            return
        self._children = Path(self._new_folder())
        patch = self._ending.enter_context(pytest.MonkeyPatch.context())
        nothing_stored = {"store": ":memory:", "cache": "only"}
        for name, value in runs.environment(self._children, nothing_stored, None).items():
            patch.setenv(name, value)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """xdist's hook, before it starts a worker."""
        node.workerinput["continuum_scratch"] = self._scratch

    # Whose calls they are

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        if not isinstance(collector, pytest.Module):
            return (yield)
        owner, report = self._recorder.begin(places.of_node(collector, "import")), None
        try:
            report = yield
        finally:
            self._recorder.end(owner, has_passed=report is not None and report.passed)
        self._finish(report)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        item.stash[_OWNER] = self._recorder.begin(places.of_node(item))
        item.stash[_HAS_PASSED] = True
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        item.stash[_HAS_PASSED] = item.stash.get(_HAS_PASSED, False) and report.passed
        if report.when == "teardown" and _OWNER in item.stash:
            owner, has_passed = item.stash[_OWNER], item.stash[_HAS_PASSED]
            del item.stash[_OWNER]
            self._recorder.end(owner, has_passed)
            if has_passed and not owner.recording and self._recorder.mode == "refresh":
                owner.path.unlink(missing_ok=True)
        self._finish(report)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        """One that several tests share has its own recordings, as any of them may come first."""
        if request.scope == "function":
            return (yield)
        recorder, teardown, has_passed = self._recorder, list[Owner](), False
        teardown_path = places.of_fixture(fixturedef, request, "teardown")

        def end_teardown() -> None:
            while teardown:
                recorder.end(teardown.pop(), has_passed=True)

        request.addfinalizer(end_teardown)  # the last to be added runs first
        owner = recorder.begin(places.of_fixture(fixturedef, request))
        try:
            value = yield
            has_passed = True
            return value
        finally:
            recorder.end(owner, has_passed)
            request.addfinalizer(lambda: teardown.append(recorder.begin(teardown_path)))

    # What became of them

    def _finish(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        """Whoever caught the exception, the test fails."""
        counts, self._recorder.counts = self._recorder.counts, Counter()
        vars(report)["continuum_calls"] = dict(+counts)  # xdist carries it to the controller
        if not (message := self._take_problems()):
            return
        if report.failed:
            report.sections.append(("Continuum", message))
        else:
            report.outcome, report.longrepr = "failed", message
            vars(report).pop("wasxfail", None)

    def _take_problems(self) -> str:
        problems = self._recorder.problems[:]
        del self._recorder.problems[: len(problems)]
        if self._children:
            num_refused = sum(c.miss == "not stored" for c in runs.counted_calls(self._children))
            problems += [_IN_A_CHILD] * (num_refused > self._num_refused)
            self._num_refused = num_refused
        is_missing = any("is not recorded" in problem for problem in problems)
        return "\n".join([*dict.fromkeys(problems), *[_ADVICE] * is_missing])

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._totals.update(getattr(report, "continuum_calls", {}))

    pytest_collectreport = pytest_runtest_logreport

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._recorder.problems and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if message := self._take_problems():
            terminalreporter.write_line(message, red=True)
        totals = [f"{count} {what}" for what, count in sorted(self._totals.items(), reverse=True)]
        calls = ", ".join(each for each in totals if not each.endswith(OF_FUNCTIONS)) or "none"
        results = ", ".join(
            e.removesuffix(OF_FUNCTIONS) for e in totals if e.endswith(OF_FUNCTIONS)
        )
        others = f"; memoised functions: {results}" if results else ""
        terminalreporter.write_line(f"continuum: model calls: {calls}{others}")
