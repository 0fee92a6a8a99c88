"""Runs whose simulator calls go through an evaluator, so that the chains stay in this process."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import xarray as xr
from rich.progress import Progress as ProgressBar
from scipy.special import logsumexp

from custom_steps.adaptation.base import UnsuitedError
from custom_steps.adaptation.context import WarmupContext, ignore_phase
from custom_steps.adaptation.joint import CompositeParameters
from custom_steps.alignment import SAMPLE_DIMS
from custom_steps.approximations.importance_sampling import ImportanceSample
from custom_steps.chain import ChainState
from custom_steps.deadline import Deadline, DeadlineExpiredError, EvaluationLimitError
from custom_steps.driver.checks import check_importance_weights
from custom_steps.driver.run import Run, show_call_count
from custom_steps.driver.segments import Job
from custom_steps.exploration.verdict import ModeCheck
from custom_steps.mixing import LOG_WEIGHT_ERROR_ATTRIBUTE, LOG_WEIGHT_STATISTIC
from custom_steps.planning.plan import SamplerPlan
from custom_steps.proposals.surrogate import Surrogate
from custom_steps.runtime.acceptance import accept, log_uniforms
from custom_steps.runtime.loop import STATISTICS
from custom_steps.runtime.state import State
from custom_steps.search.searcher import ModeSearcher
from custom_steps.simulation import Simulation
from custom_steps.surrogates.evaluator import Evaluator
from custom_steps.surrogates.screened_proposal import ScreenedProposal, SurrogateFit
from custom_steps.surrogates.split_density import Evaluations, SplitDensity
from custom_steps.surrogates.training import Trainer
from custom_steps.target import Target
from custom_steps.target.block import Block
from custom_steps.target.interception import CALL_HANDLER
from custom_steps.warmup import Warmup

_BLOCK_STEPS = 125  # The steps whose candidates are drawn together, from one generator.
_MIN_SEGMENTS_PER_CHAIN = 10
_MAX_BATCH_ELEMENTS, _MAX_BATCH_CALLS = 2**25, 2**14  # A batch must fit in the evaluator's cache.


class RecordedRun(Run):
    """A run of any kernel, which also ends when the `evaluator` reaches its limit."""

    def __init__(self, evaluator: Evaluator, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.evaluator, self._is_exhausted = evaluator, False

    @contextmanager
    def create_executor(self, executor: Executor | None, worker_count: int) -> Iterator[Executor]:
        """Yield threads for the chains, which wait for their calls in the evaluator's executor."""
        thread_count = len(self.chains) if self.evaluator.executor else 1
        pool = ThreadPoolExecutor(thread_count, "chain", CALL_HANDLER.set, (self.evaluator,))
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)

    def extend(self, draws: int, executor: Executor, bar: ProgressBar | None, local: bool) -> None:
        if bar is not None:
            show_call_count(bar, self.evaluator)
        try:
            self._advance_chains(draws, executor, bar)
        except EvaluationLimitError:
            self._is_exhausted = True
            if not any(self.draw_counts):
                raise
            self.truncate_chains()

    def _advance_chains(self, draws: int, executor: Executor, bar: ProgressBar | None) -> None:
        super().extend(draws, executor, bar, local=True)

    def get_segment_seconds(self, local: bool) -> float:
        evaluator = self.evaluator
        remaining = (evaluator.limit - evaluator.count) * max(evaluator.seconds, 1e-5)
        share = max(remaining, 1e-3) / _MIN_SEGMENTS_PER_CHAIN / len(self.chains)
        return min(super().get_segment_seconds(local), share)

    @property
    def elapsed_fraction(self) -> float:
        spent = 1 if self._is_exhausted else self.evaluator.count / self.evaluator.limit
        return max(super().elapsed_fraction, spent)

    @property
    def check_deadline(self) -> Deadline:
        return self.evaluator.limit_deadline(super().check_deadline, 1)

    def annotate_statistics(self, statistics: xr.Dataset) -> None:
        statistics.attrs["evaluations"] = self.evaluator.count
        statistics.attrs["replayed_evaluations"] = self.evaluator.replayed_count


@dataclass(frozen=True)
class RetrainingOptions:
    """When a run of adaptive length discards its draws, and trains on their evaluations."""

    min_efficiency: float = 0.25
    max_count: int = 2
    min_final_efficiency: float = 0.04
    """Below this after the last retraining, the usual kernels take over."""


class SurrogateRun(RecordedRun):
    """Independence Metropolis-Hastings on the true density, from a `ScreenedProposal`.

    A candidate depends only on its chain's seed and its step. All the calls of a round can
    therefore be made in one batch, and the draws do not depend on where or when they are made.
    """

    trainer: Trainer | None = None
    """If given, it continues the training whenever the importance weights are poor."""
    max_growth = 1.5
    _options = RetrainingOptions()
    _retraining_count = 0

    def restart(self, warmup: Warmup) -> None:
        super().restart(warmup)
        target, chain = self.job.sampler.target, self.chains[0]
        fit: SurrogateFit = chain.parameters.children[0]
        self.mode_check = ModeCheck(target, ModeSearcher(), True, None, fit.has_complete_search)
        block = Block(target, target.variables)
        self._density = SplitDensity.from_block(block, chain.state.position.copy())
        self._proposal = ScreenedProposal(fit, self._density)
        self._draw_block = lru_cache(2 * len(self.chains))(partial(_draw_block, self._proposal))
        self._last_batch: Evaluations | None = None

    def _advance_chains(self, draws: int, executor: Executor, bar: ProgressBar | None) -> None:
        batch_calls = min(_MAX_BATCH_ELEMENTS // self._density.output_count, _MAX_BATCH_CALLS)
        batch_draws = max(1, batch_calls // self.thin // len(self.chains))
        self.allocate_draws(draws)
        while (done := self.draw_counts[0]) < draws and not (done and self.timed_out):
            # The first draw is made whatever the time, so that there is a result.
            count = 1 if self.timed_out else min(draws - done, batch_draws)
            with self._show_progress(bar, draws):
                self._run_batch(count, Deadline() if self.timed_out else self.deadline)
            if self.draw_counts[0] == draws and self._retrain_if_poor():
                self.allocate_draws(draws)
        if self.draw_counts[0] < draws:
            self.truncate_chains()

    @contextmanager
    def _show_progress(self, bar: ProgressBar | None, draws: int) -> Iterator[None]:
        evaluator, done = self.evaluator, sum(self.draw_counts)
        report_count, first_count = evaluator.on_progress, evaluator.count

        def report_draws(count: int) -> None:
            report_count(count)
            if bar is not None:
                calls_per_draw = self.thin * len(self._density.graph.nodes)
                completed = max(
                    done + (count - first_count) // calls_per_draw, sum(self.draw_counts)
                )
                total = draws * len(self.chains)
                bar.update(
                    bar.task_ids[0], description="Sampling", completed=completed, total=total
                )

        evaluator.on_progress = report_draws
        try:
            yield
        finally:
            evaluator.on_progress = report_count
            report_draws(evaluator.count)

    def _run_batch(self, draw_count: int, deadline: Deadline) -> None:
        """Make `draw_count` draws for each chain, or as many as the finished calls allow."""
        density, evaluator, step_count = self._density, self.evaluator, draw_count * self.thin
        inputs = np.stack([self._get_inputs(chain, step_count) for chain in self.chains], axis=1)
        points = inputs[..., :-2].reshape(-1, density.block.size)  # By step, then by chain.
        calls = density.build_calls(points)
        try:
            with suppress(DeadlineExpiredError):
                evaluator.evaluate([call for row in calls for call in row], deadline)
        finally:
            results = [[evaluator.get_cached(call) for call in row] for row in calls]
            finished = next((i for i, row in enumerate(results) if not all(row)), len(results))
            step_count = finished // len(self.chains) // self.thin * self.thin
            if row_count := step_count * len(self.chains):
                self._last_batch = density.assemble(points[:row_count], results[:row_count])
                values = self._last_batch.log_densities.reshape(step_count, -1)
                if np.isposinf(values).any():
                    raise ValueError("The model's log density is +inf, so it has no posterior")
                for index in range(len(self.chains)):
                    self._take_steps(index, inputs[:step_count, index], values[:, index])

    def _get_inputs(self, chain: ChainState, step_count: int) -> np.ndarray:
        first_block, offset = divmod(chain.steps, _BLOCK_STEPS)
        indices = range(first_block, (chain.steps + step_count - 1) // _BLOCK_STEPS + 1)
        blocks = [self._draw_block(*chain.seed.tolist(), index) for index in indices]
        return np.vstack(blocks)[offset : offset + step_count]

    def _take_steps(self, index: int, inputs: np.ndarray, values: np.ndarray) -> None:
        """Accept or reject the candidates in `inputs`, whose log densities are `values`."""
        chain, is_nan = self.chains[index], np.isnan(values)
        position, value = chain.state.position, chain.state.log_density[0]
        current = value - self._proposal.log_density(position[None])[0]
        log_weights = np.where(is_nan, -np.inf, values - inputs[:, -2])
        for step, (row, log_weight) in enumerate(zip(inputs, log_weights, strict=True)):
            probability = np.exp(min(log_weight - current, 0))
            if is_accepted := accept(log_weight - current, row[-1]):
                position, value, current = row[:-2], values[step], log_weight
            if (step + 1) % self.thin == 0:
                draw = self.draw_counts[index]
                statistics = [is_accepted, probability, value, is_nan[step]]
                self.points[index, draw] = position[self.columns]
                self.statistics[index, draw] = statistics + [0] * (len(STATISTICS) - 4)
                self.draw_counts[index] += 1
        state = State.from_position(position, value)
        self.chains[index] = replace(chain, state=state, steps=chain.steps + len(inputs))
        self.log_weights[index].append(log_weights)
        self.nan_densities += int(is_nan.sum())

    def _retrain_if_poor(self) -> bool:
        """Return whether the chains have restarted with a surrogate that has seen their calls."""
        trainer, options, evaluator = self.trainer, self._options, self.evaluator
        if trainer is None or self._last_batch is None or self.elapsed_fraction > 0.5:
            return False
        log_weights = np.concatenate([np.concatenate(chain) for chain in self.log_weights])
        efficiency = ImportanceSample.from_log_weights(log_weights, log_weights).efficiency
        if efficiency >= options.min_efficiency and not check_importance_weights(self):
            return False
        if self._retraining_count == options.max_count:
            if efficiency < options.min_final_efficiency and evaluator.limit == np.inf:
                raise UnsuitedError(f"its importance weights had an efficiency of {efficiency:.2g}")
            return False
        self._retraining_count += 1
        # The largest weights are where the surrogate is worst, so those rows are kept longest.
        batch = self._last_batch
        values = np.fmax(batch.log_densities, -np.inf)
        order = np.argsort(values - self._proposal.log_density(batch.points))
        trainer.retrain(batch._replace(log_densities=values).take(order))
        self.restart(_create_warmup(trainer, self.plan, len(self.chains)))
        return True

    def annotate_statistics(self, statistics: xr.Dataset) -> None:
        super().annotate_statistics(statistics)
        (chain_count, draw_count, _), thin = self.points.shape, self.thin
        log_normaliser, error = self._proposal.log_normaliser
        log_weights = [np.concatenate(chain)[: draw_count * thin] for chain in self.log_weights]
        means = logsumexp(np.reshape(log_weights, (chain_count, draw_count, thin)), -1, 1 / thin)
        statistics[LOG_WEIGHT_STATISTIC] = SAMPLE_DIMS, means + log_normaliser
        statistics.attrs[LOG_WEIGHT_ERROR_ATTRIBUTE] = error


def _draw_block(proposal: ScreenedProposal, *entropy: int) -> np.ndarray:
    """Return rows of a candidate, its log proposal density and a log uniform number."""
    rng = np.random.Generator(np.random.SFC64(entropy))
    return np.column_stack([*proposal.draw(rng, _BLOCK_STEPS), log_uniforms(rng, _BLOCK_STEPS)])


def _create_warmup(trainer: Trainer, plan: SamplerPlan, chain_count: int) -> Warmup:
    """Return chains that start at points which the training has weighted by the true density."""
    parameters = CompositeParameters(np.ones(1), (trainer.fit,))
    starts, rng = trainer.draw_starts(chain_count), trainer.rng
    chains = [
        ChainState(
            rng.integers(2**32, size=4), State.from_position(point, value), parameters, rng, 0
        )
        for point, value in zip(starts.points, starts.log_densities, strict=True)
    ]
    return Warmup(chains, plan, ModeCheck(trainer.target, ModeSearcher(), True))


def create_run(simulation: Simulation, *arguments: Any) -> Run:
    """Return the kind of `Run` that `simulation` needs, given the `arguments` of a plain one."""
    if simulation.evaluator is None:
        return Run(*arguments)
    run_class = SurrogateRun if simulation.uses_surrogate else RecordedRun
    return run_class(simulation.evaluator, *arguments)


def train_surrogate_run(
    simulation: Simulation,
    target: Target,
    context: WarmupContext,
    may_retrain: bool,
    run_settings: Sequence[Any],
) -> Run:
    """Train a surrogate of the whole `target` and return its run, or raise `UnsuitedError`."""
    assert simulation.evaluator is not None
    density = SplitDensity.from_block(Block(target, target.variables), context.positions[0])
    trainer = Trainer(density, context)
    trainer.train()
    plan = simulation.revise_plan(SamplerPlan(()), target)
    warmup = _create_warmup(trainer, plan, len(context.positions))
    run = SurrogateRun(simulation.evaluator, Job(target, Surrogate()), warmup, *run_settings)
    run.trainer, context.report_phase = trainer if may_retrain else None, ignore_phase
    return run
