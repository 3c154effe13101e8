"""`probe`: which column is best for a task."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression, RidgeClassifierCV, RidgeCV
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from featurestore._base.arguments import DEFAULT_MEMORY, Size, listing, names_of, parse_size
from featurestore._base.interrupts import interruptible
from featurestore._base.progress import note
from featurestore._base.rows import Array, Indices
from featurestore._compute.batches import gather, require_finite
from featurestore._compute.data import Data
from featurestore._compute.labels import require_labelled, require_same_kind
from featurestore._compute.penalty import penalty_parameter
from featurestore._errors import ArgumentError, SchemaError
from featurestore._plan.splits import stratified_parts
from featurestore._roles import resolve
from featurestore._search.exact import Neighbors
from featurestore._store import Store, view_of
from featurestore.sklearn._fit import fit
from featurestore.sklearn._knn import find_neighbors, vote
from featurestore.sklearn._predict import score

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


@interruptible
def probe(
    train: Store,
    test: Store,
    *,
    x: str | Iterable[str] = "x",
    y: str = "y",
    model: str = "logistic",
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

    Returns
    -------
    DataFrame
        A row for each column. `score` is the accuracy, or R² for quantities. `setting` is the
        choice. `estimator` is the fitted Pipeline of scaler and model, or None for `"knn"`.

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
    task = _Task.of(ours.data, theirs.data, y, budget, progress)
    if model == "logistic" and not task.classify:
        raise SchemaError(
            f"{views[0].location}: column {y!r} holds quantities, and logistic regression needs "
            "one class label in a row. Pass model='ridge' or model='knn'."
        )
    results = []
    for name, pair in columns.items():
        results.append(_MODELS[model](task, *pair))
        if progress and len(columns) > 1:
            note(f"{name!r}: score {results[-1].score:.4f}")
    # pandas would take a Pipeline, which has a length, for a row of cells.
    estimators = np.fromiter((each.estimator for each in results), object)
    return pd.DataFrame(
        {
            "score": [each.score for each in results],
            "setting": [each.setting for each in results],
            "estimator": estimators,
        },
        pd.Index(list(columns), name="column"),
    )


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


@dataclass(frozen=True)
class _Task:
    """What the columns share. Classes are held as codes, and quantities as they are."""

    y: str
    classify: bool
    train_targets: Array
    test_targets: Array
    memory: int
    progress: bool

    @classmethod
    def of(cls, train: Data, test: Data, y: str, memory: int, progress: bool) -> "_Task":
        values = np.concatenate([gather(data, "y", memory) for data in (train, test)])
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            for data in (train, test):
                require_finite(data, "y", memory)
        if values.dtype == object:
            for data, labels in zip((train, test), np.split(values, [len(train)]), strict=True):
                require_labelled(data, set(labels.flat))
        ours = values[: len(train)]
        classify = ours.ndim == 1 and not (ours.dtype.kind == "f" and (ours % 1).any())
        if classify:
            # Test rows may hold other classes, which must not change the training rows' codes.
            values = pd.factorize(values)[0]
        else:
            train.require_numbers("y")
        if (values[: len(train)] == values[0]).all():
            raise SchemaError(
                f"{train.where}: {train.name('y')} has one value in all the training rows. Split "
                "with stratify=, or name another column with y=."
            )
        return cls(y, classify, values[: len(train)], values[len(train) :], memory, progress)

    def folds(self) -> list[tuple[Indices, Indices]]:
        """Return as few folds as hold out enough rows. Each has its share of every class."""
        rows = len(self.train_targets)
        codes = self.train_targets if self.classify else np.zeros(rows, np.int64)
        count = min(_FOLDS, rows)
        parts = np.concatenate([*stratified_parts(codes, [Fraction(1, count)] * count, 0)])
        used = range(min(math.ceil(_CHOOSING_ROWS * count / rows), count))
        return [(np.flatnonzero(parts != part), np.flatnonzero(parts == part)) for part in used]

    def fit(self, estimator: Any, rows: _Rows) -> Any:
        return fit(estimator, rows.store, x=rows.x, **self._options)

    def score(self, estimator: Any, rows: _Rows) -> float:
        return float(score(estimator, rows.store, x=rows.x, **self._options))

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
        search = task.fit(GridSearchCV(pipeline, grid, cv=task.folds()), train)
        best, chosen = search.best_estimator_, values[search.best_index_]
        if chosen < values[-1]:
            break
    return _Result(task.score(best, test), chosen, best)


def _ridge(task: _Task, train: _Rows, test: _Rows) -> _Result:
    cv = None if train.data.width() <= _NARROW else task.folds()
    ridge = (RidgeClassifierCV if task.classify else RidgeCV)(alphas=_ALPHAS, cv=cv)
    best = task.fit(make_pipeline(StandardScaler(), ridge), train)
    ridge.cv = cv and _FOLDS  # The positions would tie a clone to these rows, and fill a pickle.
    return _Result(task.score(best, test), float(ridge.alpha_), best)


def _knn(task: _Task, train: _Rows, test: _Rows) -> _Result:
    targets, rows = task.train_targets, len(train.data)
    ks = [k for k in _KS if k < rows]
    held_out = np.sort(
        np.random.default_rng(0).choice(rows, min(rows, _CHOOSING_ROWS), replace=False)
    )
    label = "Neighbours" if task.progress else None
    near_held_out, near_test = find_neighbors(
        train.data, test.data, held_out, ks[0], task.memory, label
    )

    def measure(nearest: Neighbors, truth: Array, k: int) -> float:
        predicted = vote(nearest, targets, k, classify=task.classify)
        return float(np.mean(predicted == truth) if task.classify else r2_score(truth, predicted))

    best = max(ks, key=lambda k: measure(near_held_out, targets[held_out], k))
    return _Result(measure(near_test, task.test_targets, best), best, None)


_MODELS = {"logistic": _logistic, "ridge": _ridge, "knn": _knn}
