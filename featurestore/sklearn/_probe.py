"""`probe`: which column is best for a task."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression, RidgeClassifierCV, RidgeCV
from sklearn.metrics import get_scorer, r2_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from featurestore._base.arguments import DEFAULT_MEMORY, Size, listing, names_of, parse_size
from featurestore._base.interrupts import interruptible
from featurestore._base.progress import note, one_bar, progress_bar
from featurestore._base.rows import Array, Indices
from featurestore._compute.batches import gather, require_finite
from featurestore._compute.data import Data
from featurestore._compute.labels import read_codes, require_labelled, require_same_kind
from featurestore._compute.penalty import penalty_parameter
from featurestore._errors import ArgumentError, FeatureStoreError, SchemaError
from featurestore._explore.frames import as_typed
from featurestore._plan.group_splits import stratified_group_parts
from featurestore._plan.items import ROW, is_repeated
from featurestore._plan.splits import Cohort, stratified_parts
from featurestore._roles import resolve
from featurestore._search.exact import Neighbors
from featurestore._store import Store, view_of
from featurestore.sklearn._fit import fit
from featurestore.sklearn._knn import NeighborsClassifier, NeighborsRegressor, find_neighbors
from featurestore.sklearn._predict import score
from featurestore.sklearn._private import metric_of
from featurestore.sklearn._scoring import scorers_of

# Of settings that score alike the first is chosen, so the most regularised comes first.
_ALPHAS = tuple(np.logspace(6, -1, 15).tolist())
_KS = (100, 50, 20, 10, 5, 3, 1)
# Values of C, and their tolerance. Large ones need a closer fit and many more passes, so they are
# tried only if the last of the small ones wins.
_C_GRIDS = (((1e-4, 1e-3, 1e-2, 0.1, 1.0), 1e-3), ((1.0, 10.0, 100.0), 1e-4))
# A setting is chosen on at least this many held-out rows, if there are as many.
_CHOOSING_ROWS = 2000
_FOLDS = 5
# Up to this many features, ridge can leave one row out whatever `memory` is.
_NARROW = 4096


@one_bar
@interruptible
def probe(
    train: Store,
    test: Store,
    *,
    x: str | Iterable[str] = "x",
    y: str = "y",
    model: str = "logistic",
    groups: Any = None,
    scoring: Any = None,
    memory: Size = DEFAULT_MEMORY,
    progress: bool = True,
) -> pd.DataFrame:
    """Find how well each column predicts `y`, such as the layers of a network.

    For each column it standardises the features, chooses a setting on `train` alone, fits all of
    `train`, and scores once on `test`. It runs on the active dask client, if there is one. On top
    of `memory` it holds the labels, and what `fit` does or 3 KB of neighbours for each test row.

    Parameters
    ----------
    x
        A column, or several. Ragged rows are pooled to their means.
    y
        Class labels. Fractions are quantities, which `"ridge"` and `"knn"` regress.
    model
        `"logistic"` chooses `C`, `"ridge"` chooses `alpha`, and `"knn"` chooses how many
        neighbours vote. Those are the nearest by cosine, and weigh one over their distance.
    groups
        A column of `train`, or an array. While a setting is chosen, no group is among both the
        fitted and the held-out rows. The items of an exploded view go by row, unless it is False.
        If `test` has the column too, it may share no group with `train`.
    scoring
        A scorer or its name, such as `"roc_auc"`, which chooses the setting and scores `test`.
        With a regression metric, `"ridge"` and `"knn"` regress whole numbers too.
    progress
        Show a bar in a terminal or notebook.

    Returns
    -------
    DataFrame
        A row for each column. `score` is by default the accuracy, or R² for quantities. `setting`
        is the choice. `estimator` is the fitted Pipeline of scaler and model, or None for `"knn"`.

    Examples
    --------
    >>> train, test = store.split([0.8, 0.2], stratify="y")
    >>> table = fst.sklearn.probe(train, test, x=["x"], model="ridge")
    >>> table["score"].idxmax()
    'x'
    """
    if not isinstance(model, str) or model not in _MODELS:
        raise ArgumentError(f"model must be one of {listing(_MODELS)}, not {model!r:.60}.")
    budget, views = parse_size(memory), (view_of(train, "train"), view_of(test, "test"))
    # Every column is checked before the first is read.
    names = [views[0].spec(name, "x").name for name in names_of(x)]
    if not names:
        raise ArgumentError("x must name at least one column.")
    for view in views:
        view.spec(y, "y")
    columns = {
        name: (_Rows.of(train, name, y, budget), _Rows.of(test, name, y, budget)) for name in names
    }
    for ours, theirs in columns.values():
        theirs.data.require_features_of(ours.data)
        require_same_kind(ours.data, theirs.data)
    ours, theirs = columns[names[0]]
    scorer = None if scoring is None else scorers_of(scoring, None, ours.data).get(None)
    if scorer is None and scoring is not None:
        raise ArgumentError("scoring chooses the setting, so it must be one metric.")
    regresses = getattr(metric_of(scorer), "__module__", None) == r2_score.__module__
    targets = _targets(ours.data, theirs.data, budget, regress=regresses and model != "logistic")
    has_items = ROW in views[0].columns and is_repeated(views[0], ROW)
    if groups is None and has_items:
        groups = ROW
    codes = None if groups is None or groups is False else _group_codes(ours, groups, budget)
    # Each exploded view numbers its rows from zero.
    if isinstance(groups, str) and groups in test and not (groups == ROW and has_items):
        _require_apart(ours, theirs, groups, budget)
    task = _Task(y, *targets, codes, scoring, budget, progress)
    if model == "logistic" and task.classes is None:
        raise SchemaError(
            f"{views[0].location}: column {y!r} holds quantities, and logistic regression needs "
            "one class label in a row. Pass model='ridge' or model='knn'."
        )
    results = []
    with progress_bar("Probing", len(columns), enabled=progress, unit="columns") as advance:
        for name, pair in columns.items():
            try:
                results.append(_MODELS[model](task, *pair))
            except (ValueError, AttributeError) as error:
                if scoring is None or isinstance(error, FeatureStoreError):
                    raise
                raise ArgumentError(
                    f"scoring={scoring!r:.80} cannot score model={model!r} on column {y!r}: {error}"
                ) from error
            advance(1)
            note(f"{name!r} scores {results[-1].score:.4f}")
    # pandas would take a Pipeline, which has a length, for a row of cells.
    estimators = np.fromiter((each.estimator for each in results), object)
    table = pd.DataFrame(
        {
            "score": [each.score for each in results],
            "setting": [each.setting for each in results],
            "estimator": estimators,
        },
        pd.Index(list(columns), name="column"),
    )
    return as_typed(table, columns)


class _Result(NamedTuple):
    score: float
    setting: float
    estimator: Any


class _Rows(NamedTuple):
    store: Store
    x: Any
    data: Data

    @classmethod
    def of(cls, store: Store, name: str, y: str, memory: int) -> "_Rows":
        column = store[name]
        x = column.pool("mean", memory=memory) if None in column.shape else name
        data = resolve(store, memory, x=x, y=y)
        data.require_rows("probe")
        data.require_numbers("x")
        return cls(store, x, data)


def _read_groups(rows: _Rows, groups: Any, memory: int) -> Array:
    return gather(resolve(rows.store, memory, x=rows.x, groups=groups), "groups", memory)


def _require_apart(train: _Rows, test: _Rows, name: str, memory: int) -> None:
    ours, theirs = (pd.Index(_read_groups(rows, name, memory)).unique() for rows in (train, test))
    if shared := theirs[theirs.isin(ours)].tolist():
        raise SchemaError(
            f"{test.data.where}: test shares {len(shared):,} of its {len(theirs):,} groups in "
            f"{name!r} with train, such as {shared[0]!r:.60}, which would inflate the score. Split "
            f"with groups={name!r}. If that is intended, pass groups=train[{name!r}][:]."
        )


def _group_codes(rows: _Rows, groups: Any, memory: int) -> Indices:
    codes: Indices = pd.factorize(_read_groups(rows, groups, memory), use_na_sentinel=False)[0]
    if not codes.any():
        raise SchemaError(
            f"{rows.data.where}: all training rows are in one group, so none can be held out. "
            "Train on more groups, or pass groups=False."
        )
    return codes


def _targets(
    train: Data, test: Data, memory: int, *, regress: bool
) -> tuple[Array | None, Array, Array]:
    """Return the training rows' classes if there are any, their targets, and those of `test`."""
    ours, theirs = (gather(data, "y", memory) for data in (train, test))
    for data, values in ((train, ours), (test, theirs)):
        if values.dtype == object:
            require_labelled(data, set(values.flat))
        elif not np.isfinite(values).all():
            require_finite(data, "y", memory)
    if (ours == ours[0]).all():
        raise SchemaError(
            f"{train.where}: {train.name('y')} has one value in all the training rows. Split "
            "with stratify=, or name another column with y=."
        )
    if regress or ours.ndim > 1 or (ours.dtype.kind == "f" and (ours % 1).any()):
        train.require_numbers("y")
        return None, ours, theirs
    return *read_codes(train, memory), theirs


@dataclass(frozen=True)
class _Task:
    """What the columns share. With `classes`, the training targets are places among them."""

    y: str
    classes: Array | None
    train_targets: Array
    test_targets: Array
    groups: Indices | None
    scoring: Any
    memory: int
    progress: bool

    @functools.cached_property
    def folds(self) -> list[tuple[Indices, Indices]]:
        """As few folds as hold out enough rows. Each has its share of every class, if it can."""
        rows, groups = len(self.train_targets), self.groups
        codes = np.zeros(rows, np.int64) if self.classes is None else self.train_targets.astype(int)
        count = min(_FOLDS, rows if groups is None else int(groups.max()) + 1)
        shares = [Fraction(1, count)] * count
        if groups is None:
            parts = np.concatenate([*stratified_parts(codes, shares, 0)])
        else:
            parts = np.concatenate(
                [*stratified_group_parts(codes, groups, [Cohort(rows)], shares, 0)]
            )
        held = np.zeros((count, codes.max() + 1), np.int64)
        np.add.at(held, (parts, codes), 1)
        fitted = held.sum(0) - held
        # Metrics such as ROC AUC need every class on both sides, and a classifier needs two.
        is_usable = ((held > 0) & (fitted > 0)).all(1)
        if not is_usable.any() and not (is_usable := (fitted > 0).sum(1) > 1).any():
            raise SchemaError(
                f"No fold leaves two classes of {self.y!r} to fit on, so no setting can be chosen. "
                "Train on more rows or groups."
            )
        usable = np.flatnonzero(is_usable)
        enough = held[usable].sum(1).cumsum().searchsorted(_CHOOSING_ROWS) + 1
        return [(np.flatnonzero(parts != n), np.flatnonzero(parts == n)) for n in usable[:enough]]

    def fit(self, estimator: Any, rows: _Rows) -> Any:
        return fit(estimator, rows.store, x=rows.x, **self._options)

    def score(self, estimator: Any, rows: _Rows) -> float:
        return float(score(estimator, rows.store, x=rows.x, scoring=self.scoring, **self._options))

    @property
    def _options(self) -> dict[str, Any]:
        return {"y": self.y, "memory": self.memory, "progress": self.progress}


def _logistic(task: _Task, train: _Rows, test: _Rows) -> _Result:
    for values, tol in _C_GRIDS:
        pipeline = make_pipeline(StandardScaler(), LogisticRegression(tol=tol))
        grid = [
            {f"logisticregression__{name}": [value]}
            for c in values
            for name, value in penalty_parameter(c).items()
        ]
        options = {"cv": task.folds, "scoring": task.scoring, "error_score": "raise"}
        search = task.fit(GridSearchCV(pipeline, grid, **options), train)
        best, chosen = search.best_estimator_, values[search.best_index_]
        if chosen < values[-1]:
            break
    return _Result(task.score(best, test), chosen, best)


def _ridge(task: _Task, train: _Rows, test: _Rows) -> _Result:
    # Leaving one row out keeps the rest of its group, and gives a scorer codes in place of labels.
    needs_folds = task.groups is not None or not (task.scoring is None or task.classes is None)
    cv = task.folds if needs_folds or train.data.width() > _NARROW else None
    kind = RidgeCV if task.classes is None else RidgeClassifierCV
    ridge = kind(alphas=_ALPHAS, cv=cv, scoring=task.scoring)
    best = task.fit(make_pipeline(StandardScaler(), ridge), train)
    ridge.cv = cv and _FOLDS  # The positions would tie a clone to these rows, and fill a pickle.
    return _Result(task.score(best, test), float(ridge.alpha_), best)


def _knn(task: _Task, train: _Rows, test: _Rows) -> _Result:
    data, targets, classes = train.data, task.train_targets, task.classes
    generator, none = np.random.default_rng(0), np.empty(0, np.int64)
    scorer = get_scorer(task.scoring or ("r2" if classes is None else "accuracy"))
    folds = [] if task.groups is None else task.folds
    ks = [k for k in _KS if k <= min([len(data) - 1, *(len(fitted) for fitted, _ in folds)])]

    def some(rows: Indices) -> Indices:
        return np.sort(generator.choice(rows, min(len(rows), _CHOOSING_ROWS), replace=False))

    def search(among: Data, queries: Data, own: Indices) -> tuple[Neighbors, Neighbors]:
        label = "Neighbours" if task.progress else None
        return find_neighbors(among, queries, own, ks[0], task.memory, label)

    def measure(nearest: Neighbors, truth: Array, k: int) -> float:
        model = (
            NeighborsRegressor(targets, k)
            if classes is None
            else NeighborsClassifier(targets, k, classes)
        )
        return float(scorer(model, nearest, truth))

    own = none if folds else some(np.arange(len(data)))
    near_own, near_test = search(data, test.data, own)
    trials = [] if folds else [(near_own, own)]
    for fitted, held_out in ((fitted, some(rest)) for fitted, rest in folds):
        _, (positions, distances) = search(data.take(fitted), data.take(held_out), none)
        trials.append((Neighbors(fitted[positions], distances), held_out))
    truths = [targets[rows] if classes is None else classes[targets[rows]] for _, rows in trials]
    scores = [[measure(n, t, k) for (n, _), t in zip(trials, truths, strict=True)] for k in ks]
    if np.isnan(means := np.mean(scores, 1)).all():
        raise ValueError("every number of neighbours scores NaN.")
    best = ks[np.nanargmax(means)]
    return _Result(measure(near_test, task.test_targets, best), best, None)


_MODELS = {"logistic": _logistic, "ridge": _ridge, "knn": _knn}
