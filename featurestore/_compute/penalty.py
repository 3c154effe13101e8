"""LogisticRegression's penalty, which is `C` before scikit-learn 1.10 and `alpha = 1 / C` since."""

from typing import Any

from sklearn.linear_model import LogisticRegression

HAS_ALPHA = "alpha" in LogisticRegression().get_params()


def penalty_parameter(c: float) -> dict[str, float]:
    """Return the parameter that means `C=c` to the installed scikit-learn."""
    return {"alpha": 1 / c} if HAS_ALPHA else {"C": c}


def is_given(model: Any, name: str) -> bool:
    """Whether a model has a parameter, and has not left it at the text that marks it as retired."""
    return not isinstance(getattr(model, name, "deprecated"), str)


def alpha_of(model: Any) -> float:
    if getattr(model, "penalty", "l2") is None:
        return 0.0
    return float(1 / model.C if is_given(model, "C") else model.alpha)
