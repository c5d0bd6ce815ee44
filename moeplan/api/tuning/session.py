"""One worker's steps: take a result, plan again, and ask for the next benchmark."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from costmodel.calibration.profile import Profile
from costmodel.errors import Infeasible, InputError, warn
from moeplan.api.calibrate import Calibration
from moeplan.api.plan import Plan
from moeplan.api.tuning.outcome import ListedBenchmark, Tuning
from moeplan.api.tuning.program import Program, failure_of
from moeplan.api.tuning.results import Result, digests_of, new_results, result_files, usable
from moeplan.api.tuning.setup import Setup
from moeplan.api.tuning.subject import Assessment, Subject
from moeplan.documents import tuning_words as words
from moeplan.files.output import write_files
from studies.tune import results
from studies.tune.benchmark import PAYBACK_HOURS, Benchmark
from studies.tune.record import Standing, TuningRecord
from studies.tune.study import Worker

TUNE_AGAIN = "To ask for another, raise --benchmarks; `moeplan calibrate` takes any measurement."


@dataclass
class Session:
    setup: Setup
    stored: Setup | None  # as the folder had it
    subject: Subject
    worker: Worker
    out: Path  # absolute
    most_gpus: int | None  # the limit on one benchmark
    inputs: Sequence[Path] = ()  # the user's files; the first write keeps a copy of any that it replaces
    ended: list[int] = field(default_factory=list)  # the numbers of the benchmarks that ended since the last step

    def folder_of(self, number: int) -> Path:
        return self.out / f"benchmark-{number}"

    @property
    def waiting(self) -> Benchmark | None:
        """The benchmark whose files this folder has given out."""
        benchmark = self.worker.waiting
        return benchmark if benchmark and (self.folder_of(benchmark.number) / "points.csv").exists() else None

    def _profile(self, benchmarks: Sequence[Benchmark]) -> Profile:
        return results.learnt(self.setup.problem.profile(), benchmarks, self.subject.row_of)

    def take_results(self, paths: Sequence[Path]) -> None:
        measured = self._measured(paths)
        for benchmark in measured:
            self._end(benchmark)
        if not measured:
            warn(f"{', '.join(map(str, paths))}: these results were given before, and count once.")

    def take_failure(self, reason: str) -> None:
        if benchmark := self.waiting:
            self._end(benchmark.replace(status="failed", reason=reason))
        elif reason not in [earlier.reason for earlier in self.worker.claimed]:
            raise InputError(f"no benchmark in {self.out} waits for its result. {TUNE_AGAIN}")

    def _end(self, benchmark: Benchmark) -> None:
        self.worker.tell(benchmark)
        self.ended.append(benchmark.number)

    def _measured(self, paths: Sequence[Path]) -> list[Benchmark]:
        """The benchmarks that have new results here, each with them. Those that name none are the waiting one's."""
        waiting = self.waiting
        earlier = self.worker.benchmarks
        if waiting and all(path.resolve().is_relative_to(self.folder_of(waiting.number).resolve()) for path in paths):
            # A repeat may agree exactly with the benchmark that it repeats.
            earlier = [benchmark for benchmark in earlier if benchmark.parameters != waiting.parameters]
        claimed = {benchmark.number: benchmark for benchmark in self.worker.claimed}
        new = new_results(paths, self.subject.columns, list(claimed.values()), earlier)
        if None in new:
            if not waiting:
                raise InputError(f"no benchmark in {self.out} waits for its result. {TUNE_AGAIN}")
            new[waiting.number] = [*new.get(waiting.number, ()), *new.pop(None)]
        return [self._with_results(claimed[number], given) for number, given in new.items() if number]

    def _with_results(self, benchmark: Benchmark, given: Sequence[Result]) -> Benchmark:
        """The benchmark with these results. They add to any that it has, and overrule a failure."""
        runs = usable(given, partial(self.subject.understood, benchmark))
        measured = results.measured(benchmark, runs, self.subject.row_of, self._profile(self.worker.benchmarks))
        digests = [*benchmark.digests, *(digest for result in given for digest in digests_of(result))]
        return measured.replace(rows=[*benchmark.rows, *measured.rows], digests=digests, reason=None)

    def run(self, program: Program, benchmark: Benchmark) -> None:
        """Runs a benchmark. Two refused results in a row end the loop, since the fault is probably the program's."""
        left = self._left_in_its_folder(benchmark)  # by a call that was killed
        if len(left.rows) >= len(benchmark.asked):
            self._end(left)
        elif failure := failure_of(program, self.folder_of(benchmark.number)):
            failed = benchmark.replace(status="failed", reason=failure)
            if failed.ran_out_of_memory:  # its smaller batches are as good as any
                failed = self._left_in_its_folder(benchmark).replace(status="failed", reason=failure)
            self._end(failed)
        else:
            self._end(self._as_the_program_left_it(benchmark))

    def _as_the_program_left_it(self, benchmark: Benchmark) -> Benchmark:
        folder = self.folder_of(benchmark.number)
        paths = result_files(folder)
        if not paths:
            raise InputError(f"the program left no result in {folder}. It must write measured.csv or a client's JSON.")
        try:
            for measured in self._measured(paths):
                if measured.number == benchmark.number:
                    return measured
            raise InputError(f"the results in {folder} are those of an earlier benchmark.")
        except InputError as fault:
            if [latest.status for latest in self.worker.claimed[-2:]] == ["refused", "waiting"]:
                raise
            return benchmark.replace(status="refused", reason=str(fault))

    def _left_in_its_folder(self, benchmark: Benchmark) -> Benchmark:
        """The benchmark with the results that a program wrote whole before it stopped, if any."""
        paths = result_files(self.folder_of(benchmark.number))
        if paths and all(path.read_bytes().endswith((b"\n", b"}")) for path in paths):
            with suppress(InputError):
                for measured in self._measured(paths):
                    if measured.number == benchmark.number:
                        return measured
        return benchmark

    def step(self) -> Tuning:
        """Plans with all that is measured, writes the files, and makes sure that a benchmark waits if one should."""
        done = [benchmark for benchmark in self.worker.benchmarks if benchmark.status != "waiting"]
        profile = self._profile(done)
        try:
            assessment = self.subject.assess(profile, done)
        except Infeasible as fault:
            if not done:
                raise
            self._write(self._outcome(None, None, "No plan meets the limits."), profile)
            raise Infeasible(f"with what was measured, {fault} {self.out} keeps the measurements.") from None
        plan = self._marked(assessment.plan, done, profile) if assessment.plan else None
        if self.setup != self.stored:
            self.setup.save(self.out)
        waiting = self._next(assessment)
        if not (waiting or plan or self.worker.benchmarks):
            raise Infeasible(f"no candidate{self._within()} has a chance of meeting the SLOs. Loosen them.")
        if waiting:
            folder = self.folder_of(waiting.number)
            if not self.waiting or self.setup != self.stored or waiting.folder != str(folder):
                write_files(folder, "tune", self.subject.files(waiting, plan, folder))
        self.stored = self.setup
        outcome = self._outcome(assessment._replace(plan=plan), waiting, None if waiting else self._why_done())
        self._write(outcome, profile)
        if outcome.done and done and not any(benchmark.rows for benchmark in done):
            warn(
                "no benchmark has succeeded, so nothing says that any plan runs. If the fault is not the layouts' "
                f"(see {self.folder_of(done[0].number)}), mend it, and start again with another --out."
            )
        return outcome

    def _next(self, assessment: Assessment) -> Benchmark | None:
        """The benchmark to wait for. One that the limits no longer allow is withdrawn first."""
        waiting = self.worker.waiting
        if waiting and waiting.gpus > (self.most_gpus or waiting.gpus):
            warn(f"benchmark {waiting.number} takes more than {self.most_gpus:,} GPUs, so it is withdrawn.")
            self.worker.tell(waiting.replace(status="withdrawn"))
        return self.worker.waiting or self.worker.ask(assessment.prior, self.setup.settings.benchmarks, self.folder_of)

    def _why_done(self) -> str:
        asked = len(self.worker.benchmarks)
        most = self.setup.settings.benchmarks
        if asked >= most:
            return f"That was benchmark {asked:,} of {most:,}; raise --benchmarks for more."
        if self.most_gpus and not asked:
            return f"No instance{self._within()} runs this model within the SLOs and tells enough about the plan's."
        return (
            f"No other benchmark{self._within()} is expected to repay its GPU time in {PAYBACK_HOURS} hours of service."
        )

    def _within(self) -> str:
        return f" of up to {self.most_gpus:,} GPUs" if self.most_gpus else ""

    def _marked(self, plan: Plan, done: Sequence[Benchmark], profile: Profile) -> Plan:
        """The plan with what was measured of it."""
        figures = plan.model_dump(include={"tok_s", "tok_s_low", "tok_s_high"}) | {"node_loss": plan.node_loss.share}
        finished = self.ended or [benchmark.number for benchmark in done]
        last = finished[-1] if finished else 0
        self.worker.note(
            Standing(after=last, fleet=words.fleet_text(plan.pools), gpus=plan.gpus.used, **figures), len(done)
        )
        curves = results.curves(done, self.subject.row_of, self.setup.problem.profile(), profile)
        record = TuningRecord(benchmarks=done, standings=self.worker.standings, curves=curves)
        plan = plan.replace(pools=self.subject.marked(plan, done), tuning=record)
        return plan.replace(assumptions=[*plan.assumptions[:-1], *words.evidence(plan)])

    def _outcome(self, assessment: Assessment | None, waiting: Benchmark | None, reason: str | None) -> Tuning:
        plan, best = (assessment.plan, assessment.best) if assessment else (None, None)
        claimed = {benchmark.number for benchmark in self.worker.claimed}
        benchmarks = [
            benchmark.replace(folder=str(self.folder_of(benchmark.number)))
            if benchmark.number in claimed
            else benchmark
            for benchmark in self.worker.benchmarks
        ]
        outcome = Tuning(
            done=waiting is None,
            reason=reason,
            next=waiting.number if waiting else None,
            benchmarks=[ListedBenchmark.of(benchmark) for benchmark in benchmarks],
            standings=self.worker.standings,
            unmeasured=words.unmeasured(plan, self.most_gpus) if plan else [],
            best_id=best.id if best else None,
            best_tok_s_per_gpu=best.tok_s_per_gpu if best else None,
        )
        outcome._plan = plan
        outcome._benchmarks = benchmarks
        outcome._is_new = self.ended
        self.ended = []
        return outcome

    def _write(self, outcome: Tuning, profile: Profile) -> None:
        files = {"calibration.json": Calibration(**dict(profile)).to_json(), "tune.json": outcome.to_json()}
        if outcome.plan:
            files |= outcome.plan.files()
        write_files(self.out, "tune", files, self.inputs)
        self.inputs = ()
