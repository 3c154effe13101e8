"""`fit` and `partial_fit`: resolve the arguments, and hand the estimator on to be fitted."""

from dataclasses import replace
from typing import Any, TypeVar

from featurestore._base.arguments import (
    DEFAULT_MEMORY,
    Size,
    parse_size,
    resolve_seed,
    whole_number,
)
from featurestore._base.interrupts import interruptible
from featurestore._base.progress import one_bar
from featurestore._compute.batches import gather
from featurestore._compute.labels import require_same_kind
from featurestore._compute.names import layout_of, record_names, require_names
from featurestore._errors import ArgumentError
from featurestore._plan.plan import Order
from featurestore._roles import has_column, resolve, resolve_held_out
from featurestore.sklearn import _checks as checks
from featurestore.sklearn import _estimators as estimators
from featurestore.sklearn._context import Context, Job, raise_first_error
from featurestore.sklearn._dispatch import fit_all
from featurestore.sklearn._options import Options
from featurestore.sklearn._state import refitting

Estimator = TypeVar("Estimator")


@one_bar
@interruptible
def fit(
    estimator: Estimator,
    data: Any,
    *,
    x: Any = "x",
    y: Any = "y",
    sample_weight: Any = None,
    groups: Any = None,
    epochs: int | None = None,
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
    """Fit an estimator or a Pipeline on data that need not fit in memory, and return it.

    Linear models such as `Ridge`, `Lasso` and `LogisticRegression` are fitted exactly, and so are
    `PCA` and `KMeans`. The candidates and folds of `GridSearchCV` and `RandomizedSearchCV` share
    passes. An estimator with `partial_fit` is trained through that, for as long as its own `fit`
    would. Each step starts afresh unless it has `warm_start=True`, and a fit that fails or is
    stopped leaves the estimator as it was. The result is plain scikit-learn, and unpickles
    without this package.

    Parameters
    ----------
    estimator
        The steps of a Pipeline are fitted in turn. A step in a `FrozenEstimator` stays as it is,
        and so does a fitted transformer that cannot be fitted out of core.
    data
        A Store, or the features as a dask or NumPy array.
    x, y, sample_weight
        Names of columns, or arrays with as many rows. Rows of `x` are flattened, and float16 is
        widened. `y=None` means no target. The weights go to the last step. A list as `x` or `y`
        puts its columns side by side. In `x`, text then gives a 0/1 feature for each of its sorted
        values in the training rows, and dates give seconds since 1970.
    groups
        A column or an array, for the splitter of a search or of a `CV` estimator.
    epochs
        Passes for `partial_fit`, each in a new order. By default the estimator's `max_iter`, `tol`
        and `n_iter_no_change` decide. Earlier steps of a Pipeline that are exact after one pass,
        such as scalers, get one.
    batch_size
        Rows for each call of `partial_fit`; by default as many as suit `memory`. It is raised to
        the least that the estimator takes, such as `n_components`.
    shuffle, seed
        As in `Store.batches`. If `y` is sorted, the rows of a dask or NumPy array are shuffled
        by way of a temporary file.
    classes
        All the labels, if some are in neither `data` nor `val`.
    val, scoring
        A Store or a pair `(x, y)` to score after each epoch, and how, as in `score`. The scores
        are shown in the progress bar, and kept in `estimator.validation_scores_`.
    patience
        Stop after this many epochs without a better score, and keep the best epoch's model.
    sparse
        Give `partial_fit` CSR matrices, which is much quicker where most values are zero. A packed
        column is then never made dense. Estimators that are fitted in other ways ignore it.
    memory
        The budget for rows that are read ahead and for the batch. The model comes on top.
    progress
        Show a bar in a terminal or notebook.

    Examples
    --------
    >>> from sklearn.linear_model import LogisticRegression
    >>> from sklearn.pipeline import make_pipeline
    >>> from sklearn.preprocessing import StandardScaler
    >>> model = fst.sklearn.fit(make_pipeline(StandardScaler(), LogisticRegression()), store)
    """
    order = Order(parse_size(memory), shuffle, resolve_seed(seed))
    options = Options(order, progress, epochs, batch_size, classes, sparse, scoring, patience)
    with refitting(estimator, afresh=True):
        _train(estimator, prepare(estimator, data, x, y, sample_weight, groups, options, val))
    return estimator


@one_bar
@interruptible
def partial_fit(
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
    """Train an estimator or a Pipeline further, from what it has learned so far, and return it.

    Steps with `partial_fit` go on learning, and other fitted steps stay as they are. If training
    fails or is stopped, the estimator is as it was.

    Parameters
    ----------
    epochs
        Passes over `data`.
    data, x, y, sample_weight, batch_size, shuffle, seed, classes, val, scoring, patience
        As in `fit`.
    sparse, memory, progress
        As in `fit`.

    Examples
    --------
    >>> from sklearn.linear_model import SGDClassifier
    >>> model = SGDClassifier()
    >>> for part in store.split([0.5, 0.5]):
    ...     model = fst.sklearn.partial_fit(model, part)
    """
    order = Order(parse_size(memory), shuffle, resolve_seed(seed))
    epochs = whole_number(epochs, "epochs", minimum=1)
    options = Options(order, progress, epochs, batch_size, classes, sparse, scoring, patience)
    options = replace(options, goes_on=True)
    for last in list(estimators.steps_of(estimator))[-1:]:
        if estimators.starts_afresh(last):
            raise ArgumentError(
                f"{type(last).__name__} has no partial_fit, so it cannot go on learning. Call "
                "fst.sklearn.fit on all the rows, which fst.concat can join."
            )
    with refitting(estimator, afresh=False):
        _train(estimator, prepare(estimator, data, x, y, sample_weight, None, options, val))
    return estimator


def _train(estimator: Any, context: Context) -> None:
    steps = list(estimators.steps_of(estimator))
    splits = (estimators.is_search(s) or getattr(s, "cv", None) is not None for s in steps)
    if context.groups is not None and not any(splits):
        raise ArgumentError(
            f"groups is for making folds, and {type(steps[-1]).__name__} makes none. Leave it out, "
            "or give cv=GroupKFold() to a CV estimator, a search or fst.sklearn.cross_validate."
        )
    if estimators.stays_fitted(steps[0]) or not estimators.starts_afresh(steps[-1]):
        context.data.require_features(getattr(steps[0], "n_features_in_", None))
    afresh = _is_afresh(steps, context.options)
    require_names(estimator, context.data, afresh=afresh)
    job = Job(estimator)
    fit_all([job], context)
    raise_first_error([job])
    if afresh or context.data.feature_names:
        record_names(estimator, context.data)


def _is_afresh(steps: list[Any], options: Options) -> bool:
    """Whether a fit keeps nothing that ties the estimator to its earlier features."""
    is_warm = any(getattr(step, "warm_start", False) for step in steps)
    return not (options.goes_on or is_warm or estimators.stays_fitted(steps[0]))


def prepare(
    estimator: Any, data: Any, x: Any, y: Any, weights: Any, groups: Any, options: Options, val: Any
) -> Context:
    """Resolve and check the arguments of `fit`, or of a call that takes the same."""
    steps, memory = list(estimators.steps_of(estimator)), options.memory
    checks.check_steps(steps, weighted=weights is not None)
    if weights is not None:
        checks.require_no_routing(estimator)
    supervised = any(map(estimators.needs_target, steps))
    if supervised and y is None:
        raise ArgumentError(f"{type(steps[-1]).__name__} needs a target, but y is None.")
    if not supervised and isinstance(y, str) and y == "y" and not has_column(data, y):
        y = None
    layout = layout_of(estimator, afresh=_is_afresh(steps, options))
    train = resolve(data, memory, x=x, y=y, sample_weight=weights, layout=layout)
    train.require_rows("fit on")
    if val is not None:
        held_out = resolve_held_out(val, "val", train, memory, x=x, y=y)
        held_out.require_rows("score")
        held_out.require_features_of(train)
        if supervised:
            require_same_kind(train, held_out)
        options = replace(options, held_out=held_out)
    checks.check_models([estimator], train, options)
    if groups is not None:
        grouped = resolve(data, memory, x=x, groups=groups, layout=train.layout)
        groups = gather(grouped, "groups", memory)
    return Context(train, options, groups)
