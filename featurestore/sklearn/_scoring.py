"""Scores of fitted models by any of scikit-learn's scorers, with a pass for them all.

A scorer cannot be asked which outputs it needs. So each is first run until it calls a method of its
model, then one pass finds all those outputs, and the scorers are run again.
"""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import check_scoring
from sklearn.utils import get_tags

from featurestore._base.rows import Array, Indices
from featurestore._compute.batches import features, gather
from featurestore._compute.data import Data
from featurestore._compute.labels import require_labelled
from featurestore._compute.passes import pack
from featurestore._errors import ArgumentError, SchemaError, warn
from featurestore._plan.budget import joint_models_bytes
from featurestore._plan.plan import Order
from featurestore.sklearn import _estimators as estimators
from featurestore.sklearn import _private as private
from featurestore.sklearn._categories import Encoding
from featurestore.sklearn._context import Context, Job, pick
from featurestore.sklearn._options import Options
from featurestore.sklearn._responses import RESPONSES, Request, respond


class Test(NamedTuple):
    """A fitted job to score on some rows, or on all. `weights` is for every row of the data."""

    job: Job
    rows: Indices | None
    scoring: Any
    weights: Array | None = None
    error_score: Any = "raise"
    # Whether the weights are for the score itself, and so go even to a metric that names none.
    must_weigh: bool = False


def scorers_of(scoring: Any, model: Any, data: Data) -> dict[str | None, Any]:
    """Return a scorer for each named metric, or one under None.

    In place of a scorer, "mean" and "sum" say how the model's own scores of batches combine.
    """
    if scoring is None:
        *_, last = estimators.steps_of(model)
        while _is_chooser(last) and last.scoring is None:
            *_, last = estimators.steps_of(getattr(last, "best_estimator_", last.estimator))
        if (scoring := _own_metric(last, data)) is None:
            return {None: _combination(last)}
        # A search with several metrics scores by the one that chose its best model.
        if isinstance(refit := getattr(last, "refit", None), str):
            scorers = scorers_of(scoring, model, data)
            if refit in scorers:
                return {None: scorers[refit]}
            return {None: lambda *given, **named: _select(scorers[None](*given, **named), refit)}
    try:
        scorer = check_scoring(scoring=scoring)
    except (ValueError, TypeError) as error:
        raise ArgumentError(
            f"scoring={scoring!r:.80} is not a scorer or the name of one. "
            "sklearn.metrics.get_scorer_names() lists the names."
        ) from error
    return private.named_scorers(scorer) or {None: scorer}


def takes_weights(scorer: Any) -> bool:
    """Whether a scorer gets the weights of a fit. As in scikit-learn, warn if it does not."""
    if not (takes := "sample_weight" in inspect.signature(private.metric_of(scorer)).parameters):
        warn(f"The scoring {scorer!r:.80} does not support sample_weight, and is not weighted.")
    return takes


def _is_chooser(step: Any) -> bool:
    """Whether a step is a search of any kind that is fitted, or one that can be."""
    return hasattr(step, "best_estimator_") or estimators.is_search(step)


def _select(scores: Any, name: str) -> Any:
    return scores[name] if isinstance(scores, dict) else scores


def _own_metric(step: Any, data: Data) -> Any:
    """Return the `scoring` that equals a fitted step's `score`, or None if none is known to."""
    if _is_chooser(step):
        return step.scoring
    # "warn" stands for a default that is about to change, and means accuracy.
    if isinstance(step, LogisticRegressionCV) and step.scoring not in (None, "warn"):
        return step.scoring
    if getattr(type(step), "score", None) is RegressorMixin.score:
        return "r2"
    one_target = "y" in data and data.width("y") == 1
    return "accuracy" if one_target and _scores_accuracy(step) else None


def _scores_accuracy(step: Any) -> bool:
    """Whether a step is a classifier that has not replaced scikit-learn's `score`."""
    method = getattr(type(step), "score", ClassifierMixin.score)
    return estimators.kind_of(step) == "classifier" and method.__module__.startswith("sklearn.")


def _combination(step: Any) -> str:
    if type(step).__name__.endswith(("KMeans", "KernelDensity")):
        return "sum"
    is_likelihood = hasattr(step, "score") and hasattr(step, "score_samples")
    if _scores_accuracy(step) if estimators.kind_of(step) == "classifier" else is_likelihood:
        return "mean"
    raise ArgumentError(
        f"{type(step).__name__} has no score that can be found in batches. Name a metric with "
        "scoring=."
    )


def score_model(
    model: Any, data: Data, scoring: Any, memory: int, *, progress: bool = False
) -> Any:
    weights = gather(data, "sample_weight", memory) if "sample_weight" in data else None
    context = Context(data, Options(Order(memory), progress))
    return score_all([Test(Job(model), None, scoring, weights, must_weigh=True)], context)[0]


def best_candidate(means: Array, step: Any) -> int:
    """Return the place of the first highest score. Refuse to choose if there is none."""
    if np.isnan(means).all():
        raise SchemaError(
            f"{type(step).__name__} cannot choose, since every candidate scores NaN in some fold. "
            "Give scoring= and cv= that suit the labels. In a search, error_score='raise' shows "
            "why a scorer fails."
        )
    return int(np.nanargmax(means))


def score_all(tests: Sequence[Test], context: Context) -> list[Any]:
    """Return a number for each test, or a dict of them for several metrics."""
    needs_labels = (
        isinstance(test.scoring, str) or estimators.kind_of(test.job.last) == "classifier"
        for test in tests
    )
    if "y" in context.data and context.data.has_text_targets and any(needs_labels):
        require_labelled(context.data, set(np.asarray(context.y).flat))
    subsets: dict[int, tuple[Indices | None, Any]] = {}
    sizes = []
    for test in tests:
        if id(test.rows) not in subsets:
            rows = None if test.rows is None else np.sort(test.rows)
            x = context.take(rows).only("x").arrays(context.options.memory)["x"]
            subsets[id(test.rows)] = rows, x.reshape(len(x), -1) if x.ndim > 2 else x
        # Until it is scored, a test holds a number for each of its rows and classes.
        width = max(len(getattr(test.job.last, "classes_", ())), 1)
        sizes.append((test, 8 * width * len(context.data if test.rows is None else test.rows)))
    scores = []
    for group in pack(sizes, joint_models_bytes(context.options.memory)):
        models = [_StandIn(test, *subsets[id(test.rows)], context) for test in group]
        while wanted := [(model, method) for model in models for method in model.attempt()]:
            requests = [model.request(method) for model, method in wanted]
            outputs = respond(requests, context, "Scoring")
            for (model, method), out in zip(wanted, outputs, strict=True):
                model.outputs[method] = out
        scores += [model.scores.get(None, model.scores) for model in models]
    return scores


class _Wanted(BaseException):
    """Ends a scorer that asks for an output which is not there yet. It is no error to catch."""


class _StandIn:
    """A proxy of a model for its scorers, which answers from the outputs of shared passes."""

    def __init__(self, test: Test, rows: Indices | None, x: Any, context: Context) -> None:
        """`rows` are the test's, ascending, and `x` is a lazy array of their features."""
        self._test, self._rows, self._x, self._shared = test, rows, x, context
        if (job := test.job).before and isinstance(job.before[0], Encoding):
            # Scorers get the user's own estimator, and the features that it was fitted on.
            self._x, job = job.before[0].func(x), replace(job, before=job.before[1:])
        self._model = job.model
        self._scorers = scorers_of(test.scoring, self._model, context.data)
        self.outputs: dict[str, Array | Exception] = {}
        self.scores: dict[str | None, Any] = {}

    def request(self, method: str) -> Request:
        job = self._test.job
        # Steps that have joined `before` are not applied again by their Pipeline.
        model = job.last if job.before else job.estimator
        weights = self._weights(job.last.score) if method == "score" else None
        return Request(model, job.before, self._rows, method, weights)

    def _weights(self, scorer: Any) -> Array | None:
        weights = self._test.weights
        return (
            weights if weights is None or self._test.must_weigh or takes_weights(scorer) else None
        )

    def attempt(self) -> set[str]:
        """Run the scorers that have no result yet, and return the methods that they wait for."""
        wanted = set()
        for name, scorer in self._scorers.items():
            if name in self.scores:
                continue
            try:
                score = self._run(scorer)
            except _Wanted as want:
                wanted.add(want.args[0])
                continue
            except Exception as error:
                if (score := self._test.error_score) == "raise":
                    raise
                warn(f"Scoring failed, so the score is set to {score}: {error!r}")
            self.scores[name] = score if isinstance(score, dict) else float(score)
        if not wanted:
            self.scores = {name: self.scores[name] for name in self._scorers}
        return wanted

    def _run(self, scorer: Any) -> Any:
        if isinstance(scorer, str):
            scores, weights = self._output("score").T
            return scores.sum() if scorer == "sum" else np.average(scores, weights=weights)
        rows, weights = self._rows, self._weights(scorer)
        options = {} if weights is None else {"sample_weight": pick(weights, rows)}
        return scorer(self, self._x, pick(self._shared.y, rows), **options)

    def _output(self, method: str) -> Array:
        if method not in self.outputs:
            raise _Wanted(method)
        if isinstance(out := self.outputs[method], Exception):
            raise out
        return out

    def __sklearn_tags__(self) -> Any:
        model = self._model
        # A model from another library may have none.
        return get_tags(model if hasattr(model, "__sklearn_tags__") else BaseEstimator())

    def __getitem__(self, key: Any) -> Any:
        return self._model[key]

    def __len__(self) -> int:
        return len(self._model)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        last = self._test.job.last
        # A MultiOutputClassifier gets these from its `fit`, but not from its `partial_fit`.
        if name == "classes_" and not hasattr(last, name) and hasattr(last, "estimators_"):
            return [each.classes_ for each in last.estimators_]
        attribute = getattr(self._model, name)
        if name not in RESPONSES:
            return attribute

        def response(x: Any) -> Any:
            if x is not self._x:
                return attribute(features(np.asarray(x)))
            out = self._output(name)
            return list(out.swapaxes(0, 1)) if out.ndim == 3 else out

        response.__name__ = name  # Scorers tell probabilities from margins by this.
        return response
