"""A judge's agreement with reference labels."""

from collections.abc import Sequence

from forearm.core.results import Agreement

MIN_ROW_COUNT = 30
MIN_RECALL = 0.85
MIN_KAPPA = 0.6


def compute_agreement(rows: Sequence[tuple[bool, bool | None]]) -> Agreement:
    """Compare `(label, prediction)` rows. A prediction of None counts as a disagreement."""
    pairs = [(label, not label if prediction is None else prediction) for label, prediction in rows]
    row_count = len(pairs)
    true_positives = pairs.count((True, True))
    labeled_positives = sum(label for label, _ in pairs)
    predicted_positives = sum(prediction for _, prediction in pairs)
    observed_agreement = (true_positives + pairs.count((False, False))) / row_count
    expected_agreement = (
        labeled_positives * predicted_positives
        + (row_count - labeled_positives) * (row_count - predicted_positives)
    ) / row_count**2
    kappa = None
    if expected_agreement < 1:
        kappa = (observed_agreement - expected_agreement) / (1 - expected_agreement)
    return Agreement(
        n=row_count,
        agreement=observed_agreement,
        recall=true_positives / labeled_positives if labeled_positives else None,
        precision=true_positives / predicted_positives if predicted_positives else None,
        kappa=kappa,
    )


def check_agreement(agreement: Agreement | None) -> list[str]:
    """Return the reasons why a model judge with this `agreement` cannot support a passing gate."""
    if agreement is None or agreement.n < MIN_ROW_COUNT:
        row_count = agreement.n if agreement else 0
        return [
            f"The judge's agreement with reference labels is unknown: the policy has {row_count} labeled "
            f"completions. Provide at least {MIN_ROW_COUNT}."
        ]
    if (agreement.recall or 0) < MIN_RECALL or (agreement.kappa or 0) < MIN_KAPPA:
        return [
            f"The judge's agreement with reference labels is too low: {agreement}. The gate requires "
            f"recall {MIN_RECALL:.0%} and kappa {MIN_KAPPA}. Use a stronger judge model."
        ]
    return []
