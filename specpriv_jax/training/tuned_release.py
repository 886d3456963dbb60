"""Fits a `tuned` release: the quantiser, and a latent code for each of its codewords."""

import numpy as np
from scipy import special

from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.engine.loop import Loop, run_phase
from specpriv_jax.nets.stack import Stack
from specpriv_jax.phases import codes
from specpriv_jax.release import tuned
from specpriv_jax.release.tuned import Quantiser, TunedPolicy
from specpriv_jax.settings.checks import fewest_bits
from specpriv_jax.settings.schema import ReleaseConfig
from specpriv_jax.training.context import Context
from specpriv_jax.training.stages import Results, hidden_columns

_CODEBOOK_STEPS = 150


def fit(context: Context, config: ReleaseConfig) -> tuple[TunedPolicy, Results]:
    sample, classes = context.validation, context.models.classes
    student = context.models.folder.tuning(config.hide).params()
    logits = map_rows(
        tuned.logits_of, (context.stack, student), context.dataset.images, sample.rows
    )
    bits = config.bits or fewest_bits(len(classes))
    quantiser = quantiser_for(context, config, logits, bits)
    indices = np.asarray(quantiser(logits))
    wanted = tuned.codeword_scores(quantiser, indices, sample.teacher)
    codebook, served = _codebook(context, wanted)
    missed = sorted({classes[c] for c in wanted.argmax(1)[served.argmax(1) != wanted.argmax(1)]})
    error, warnings = float(np.abs(served - wanted).max()), []
    if missed:
        warnings.append(
            f"No latent code was found on which the task model answers {', '.join(missed)}, so "
            "this release gets those images wrong. Train the autoencoder and task model longer."
        )
    if error > 0.05:
        warnings.append(f"Its scores are up to {error:.2f} away from their calibration.")
    return TunedPolicy(student, quantiser, codebook), {
        "bits": bits,
        "scores": served.tolist(),
        "calibration_error": error,
        "validation_balanced_accuracy": context.score(served.argmax(1)[indices]),
        "warnings": warnings,
    }


def quantiser_for(
    context: Context, config: ReleaseConfig, logits: np.ndarray, bits: int
) -> Quantiser:
    """`logits` are the student's on the validation sample."""
    sample = context.validation
    hidden = hidden_columns(context, config.hide)[sample.rows] if config.hide else None
    return tuned.fit_quantiser(logits, sample.teacher, bits, hidden)


def _codebook(context: Context, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Codes on which the server's scores are `wanted`, and the scores that they do get.

    They start from draws of the prior rather than from images, so that none is a person's face.
    """
    count, latent = len(wanted), context.config.autoencoder.latent
    draws = np.random.default_rng(context.seed("codebook")).standard_normal((2048, latent), "f4")
    fit_of_draws = _log_scores(context, draws) @ wanted.T
    start = draws[fit_of_draws.argmax(0)]
    columns = {"index": np.arange(count, dtype=np.int32), "values": start, "targets": wanted}
    feed = Feed(columns, np.arange(count), count, context.seed("codebook"))
    problem = codes.Problem(context.stack, start, np.zeros(latent, bool), _CODEBOOK_STEPS)
    fitted = run_phase(codes, problem, feed, Loop())
    improved = (_log_scores(context, fitted) * wanted).sum(1) >= fit_of_draws.max(0)
    codebook = np.where(improved[:, None], fitted, start)
    return codebook, np.exp(_log_scores(context, codebook))


def _log_scores(context: Context, z: np.ndarray) -> np.ndarray:
    return special.log_softmax(map_rows(Stack.serve, context.stack, z), axis=1)
