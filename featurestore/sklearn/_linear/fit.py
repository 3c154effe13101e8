"""All the linear models of a call, fitted in as few passes as they can share."""

from collections.abc import Sequence

from sklearn.linear_model import LogisticRegressionCV
from sklearn.svm import LinearSVC

from featurestore.sklearn import _private as private
from featurestore.sklearn._context import Context, Job, raise_first_error
from featurestore.sklearn._estimators import is_per_label
from featurestore.sklearn._linear.cv import LogisticPath, Path, RidgePath, fit_leaving_one_out
from featurestore.sklearn._linear.designs import Designs
from featurestore.sklearn._linear.models import Fit, fit_linear
from featurestore.sklearn._linear.parameters import check_linear
from featurestore.sklearn._linear.per_label import PerLabel
from featurestore.sklearn._model_selection.evaluation import score_together


def fit_linear_models(jobs: Sequence[Job], context: Context) -> None:
    """Fit any of the linear models. Plain ones share the passes of the others' folds and labels."""
    designs, plain, left_out, wrappers, paths = Designs(context), [], [], [], list[Path]()
    for job in jobs:
        with job.guard():
            private.validate_parameters(job.last)
            check_linear(job.last)
            if is_per_label(job.last):
                wrappers.append(PerLabel(job, designs))
                plain += wrappers[-1].fits
                continue
            labels = designs.labels(job)
            if isinstance(job.last, LinearSVC):
                plain.append(Fit(job, designs.with_class_weights(job, labels), context.weights))
                continue
            fit = Fit(job, labels, designs.weights(job, labels))
            if isinstance(job.last, LogisticRegressionCV):
                paths.append(LogisticPath(fit, designs))
            elif not hasattr(job.last, "cv"):
                plain.append(fit)
            elif job.last.cv is None:
                left_out.append(fit)
            else:
                paths.append(RidgePath(fit, designs))
    fit_leaving_one_out(left_out, designs)
    trials = [trial for path in paths for trial in path.trials]
    fit_linear([*plain, *trials], designs)
    raise_first_error([trial.job for trial in trials])
    score_together([path.evaluation for path in paths], context)
    refits = [refit for path in paths for refit in path.choose()]
    fit_linear(refits, designs)
    raise_first_error([refit.job for refit in refits])
    for path in paths:
        path.finish()
    for wrapper in wrappers:
        wrapper.finish()
