"""`fit`: resolve the arguments, and hand the estimator to the method that suits it."""

from typing import Any, TypeVar

from featurestore._base.arguments import (
    DEFAULT_MEMORY,
    Size,
    parse_size,
    resolve_seed,
    whole_number,
)
from featurestore._errors import ArgumentError
from featurestore._plan.plan import Order
from featurestore._roles import has_column, resolve, resolve_held_out
from featurestore._training.labels import require_same_kind
from featurestore.sklearn import _estimators as estimators
from featurestore.sklearn._options import Options
from featurestore.sklearn._steps import check_steps, fit_steps

Estimator = TypeVar("Estimator")


def fit(
    estimator: Estimator,
    data: Any,
    *,
    x: Any = "x",
    y: Any = "y",
    sample_weight: Any = None,
    epochs: int = 1,
    batch_size: int | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    classes: Any = None,
    val: Any = None,
    scoring: Any = None,
    patience: int | None = None,
    sparse: bool = False,
    memory: Size = DEFAULT_MEMORY,
    progress: bool = True,
) -> Estimator:
    """Train an estimator that has `partial_fit`, or a Pipeline of them, and return it.

    An estimator that is fitted already goes on learning. The result is plain scikit-learn, and
    unpickles without this package.

    Parameters
    ----------
    estimator
        The steps of a Pipeline are fitted in turn. Stateless steps are allowed, and so are fitted
        transformers without `partial_fit`, which stay as they are.
    data
        A Store, or the features as a dask or NumPy array.
    x, y, sample_weight
        Names of columns, or arrays with as many rows. Rows of `x` are flattened, and float16 is
        widened. `y=None` means no target. The weights go to the last step.
    epochs
        Passes over the data, each in a new order. Earlier steps of a Pipeline that are exact
        after one pass, such as scalers, get one.
    batch_size
        Rows for each call of `partial_fit`; by default as many as suit `memory`. It is raised to
        the least that the estimator takes, such as `n_components`.
    shuffle, seed
        As in `Store.batches`. A dask array can only be mixed a few blocks at a time, so make it
        with `to_dask(shuffle=True)` if the store is sorted by class.
    classes
        All the labels, if some are in neither `data` nor `val`.
    val, scoring
        A Store or a pair `(x, y)` to score after each epoch, and how, as in `score`. The scores
        are shown with the progress bar and kept in `estimator.validation_scores_`.
    patience
        Stop after this many epochs without a better score, and keep the best epoch's model.
    sparse
        Give `partial_fit` CSR matrices, which is much quicker where most values are zero. A packed
        column is then never made dense. Estimators that are fitted in other ways ignore it.
    memory
        The budget for rows that are read ahead and for the batch. The model comes on top.

    Examples
    --------
    >>> model = make_pipeline(StandardScaler(), SGDClassifier())  # doctest: +SKIP
    >>> fst.sklearn.fit(model, train, epochs=20, val=val, patience=3)  # doctest: +SKIP
    """
    budget = parse_size(memory)
    steps = list(estimators.steps_of(estimator))
    if not steps:
        raise ArgumentError("The Pipeline has no step to fit.")
    check_steps(steps, weighted=sample_weight is not None)
    last = steps[-1]
    supervised = any(map(estimators.needs_target, steps))
    if supervised and y is None:
        raise ArgumentError(f"{type(last).__name__} needs a target, but y is None.")
    if not supervised and isinstance(y, str) and y == "y" and not has_column(data, y):
        y = None
    train = resolve(data, budget, x=x, y=y, sample_weight=sample_weight)
    train.require_rows("fit on")
    train.require_features(getattr(steps[0], "n_features_in_", None))
    held_out = None
    if val is not None:
        held_out = resolve_held_out(val, "val", budget, x=x, y=y)
        held_out.require_rows("score")
        held_out.require_features(train.width())
        if supervised:
            require_same_kind(train, held_out)
    options = Options(
        Order(budget, shuffle, resolve_seed(seed)),
        progress,
        whole_number(epochs, "epochs", minimum=1),
        None if batch_size is None else whole_number(batch_size, "batch_size", minimum=1),
        classes,
        held_out,
        scoring,
        patience,
        sparse,
    )
    fit_steps(estimator, train, options)
    return estimator
