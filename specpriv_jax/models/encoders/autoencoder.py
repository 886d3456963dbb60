"""The paper's encoder: a Fourier front end and a disentangling VAE, trained on the run's images."""

import functools

import jax
import numpy as np
from jax import Array

from specpriv_jax.data.sources import preprocessing_of
from specpriv_jax.data.splits import subsample
from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.engine.loop import Loop, run_phase
from specpriv_jax.engine.records import Results
from specpriv_jax.engine.stage import Stage, StageFolder
from specpriv_jax.engine.trees import Params
from specpriv_jax.errors import SpecprivError
from specpriv_jax.models.encoders.base import EncoderBrief
from specpriv_jax.models.onnx_io.conversion import to_onnx
from specpriv_jax.nets import custom, probing
from specpriv_jax.nets.pure import pure
from specpriv_jax.paper import fourier
from specpriv_jax.paper.autoencoder import Autoencoder
from specpriv_jax.phases import autoencoder
from specpriv_jax.settings.fields import check_layers
from specpriv_jax.settings.schema import Config, EncoderConfig

_ADVICE = "Let it keep more, or train the autoencoder longer."
_FOR_PHOTOS = (
    "The `folder` preset's autoencoder suits small, aligned pictures. For ordinary photos use the "
    "`photos` preset, which has a pretrained encoder."
)
_STATISTICS_IMAGES = 2048
_PRINCIPAL_VALUES = 320_000_000  # pixel values that the principal start holds in memory


class TrainedEncoder:
    """An `RunEncoder` with a decoder. Its settings are the section `autoencoder`."""

    decodes = True

    def __init__(self, brief: EncoderBrief) -> None:
        self._config, self._run, self._corpus, self._parts = brief
        config, parts = brief.config, brief.parts
        self.stage = StageFolder(brief.run / "autoencoder")
        self.preprocessing = preprocessing_of(config.data)
        self.advice = _FOR_PHOTOS if config.preset == "folder" else _ADVICE
        shape = config.data.size, config.data.channels
        self._model = Autoencoder(config.autoencoder, *shape, parts.encoder, parts.decoder)

    @staticmethod
    def check(config: Config) -> None:
        settings, size = config.autoencoder, config.data.size
        if config.encoder != EncoderConfig():
            raise SpecprivError("The encoder.* settings apply only with an encoder.source.")
        if settings.band > size // 2:
            raise SpecprivError(
                f"autoencoder.band must be at most half of data.size ({size // 2}), "
                f"not {settings.band}."
            )
        if settings.decoder == "spectrum" and settings.reconstruction == "bernoulli":
            raise SpecprivError(
                "autoencoder.decoder=spectrum needs autoencoder.reconstruction=pixel or spectral."
            )
        if settings.gan.features and not settings.gan.weight:
            raise SpecprivError("autoencoder.gan.features needs autoencoder.gan.weight above 0.")
        linear_paths = (settings.encoder, settings.decoder) == ("hybrid", "spectrum")
        if settings.start == "principal" and not linear_paths:
            raise SpecprivError(
                "autoencoder.start=principal needs autoencoder.encoder=hybrid and "
                "autoencoder.decoder=spectrum; otherwise set autoencoder.start=random."
            )
        if settings.hidden or settings.decoder == "spectrum":
            check_layers("autoencoder.hidden", settings.hidden)
        check_layers("autoencoder.widths", settings.widths)
        check_layers("autoencoder.gan.widths", settings.gan.widths)

    def plan(self) -> Stage:
        code = dict(self._behaviours)
        for part, given in self._parts.given().items():
            stored = self.stage.custom.get(part, "")
            code[part] = stored if custom.matches(stored, given) else custom.describe(given)
        sections = ("seed", "autoencoder")
        return Stage("autoencoder", self.stage, self._train, sections, code, self._problem)

    def network(self) -> tuple[Autoencoder, Params]:
        return self._model, self._params

    def posterior(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return map_rows(self._model.encode, self._params, self._corpus().dataset.images, rows)

    def features(self, rows: np.ndarray) -> np.ndarray:
        return self.posterior(rows)[0]

    def export(self) -> bytes:
        def codes(images: Array) -> Array:
            return self._model.encode(self._params, images)[0]

        return to_onnx(codes, self._probes, ("images", "codes"))[0]

    @property
    def _probes(self) -> np.ndarray:
        return probing.pictures((self._model.size, self._model.size, self._model.channels))

    @functools.cached_property
    def _params(self) -> Params:
        """The weights, provided that the modules at hand are those that they were trained in."""
        stage = self.stage
        for part in ("encoder", "decoder"):
            stored, given = stage.custom.get(part), getattr(self._parts, part)
            if stored is None and given is None:
                continue
            if stored is None or given is None or not custom.matches(stored, given):
                offered = "the built-in one" if given is None else custom.describe(given)
                raise SpecprivError(
                    f"{self._run} was trained with the {part} {stored or 'built in'}, "
                    f"not {offered}. A run stores no code: pass your own module as {part}=... "
                    "from Python."
                )
        if edited := probing.changed(stage.custom, self._behaviours):
            raise SpecprivError(
                f"The {edited[0]} is not what {self._run} was trained with: on fixed "
                "probes it gives other outputs. Pass the original, or train a new run."
            )
        return stage.params()

    @functools.cached_property
    def _behaviours(self) -> dict[str, str]:
        """What the user's own parts give on fixed probes, under made-up weights."""
        model, supplied, pictures, found = self._model, self._parts, self._probes, {}
        codes, images = probing.codes(model.latent, len(pictures)), pictures / np.float32(255)
        with jax.default_matmul_precision("highest"):
            if not model.built_in:
                statistics = fourier.fit(pictures)
                shapes = jax.eval_shape(lambda key: model.init(key, statistics), jax.random.key(0))
                params = probing.weights(shapes) | {"front_end": statistics}
            if supplied.encoder is not None:
                found["encoder"] = jax.jit(lambda x: model.encode(*x))((params, pictures))
            if supplied.decoder is not None:
                found["decoder"] = [jax.jit(lambda x: model.render(*x))((params, codes))]
            if supplied.discriminator is not None:
                judge = pure(supplied.discriminator)
                like = jax.eval_shape(lambda key: judge.init(key, images), jax.random.key(0))
                judged = jax.jit(lambda x: judge.apply(*x, images)[0])(probing.weights(like))
                found["discriminator"] = [judged]
            if loss := supplied.loss:
                inputs = (images, 0.1 + 0.8 * images[::-1], codes, -np.abs(codes[::-1]))
                found["loss"] = [jax.jit(lambda x: loss(*x))(inputs)]
        return {f"{part}'s {probing.ENDING}": probing.behaviour(*x) for part, x in found.items()}

    def _sample(self, count: int) -> np.ndarray:
        """With exact mirror pairs each principal axis is symmetric or antisymmetric, which gathers
        a symmetric attribute into half as many dimensions."""
        corpus, flip = self._corpus(), self._config.autoencoder.flip
        chosen = np.asarray(
            corpus.dataset.images[subsample(corpus.splits.train, count // (1 + flip))]
        )
        return np.concatenate([chosen, chosen[:, :, ::-1]]) if flip else chosen

    def _problem(self) -> autoencoder.Problem:
        count, parts = len(self._corpus().splits.train), self._parts
        statistics, steps = (
            fourier.fit(self._sample(_STATISTICS_IMAGES)),
            self._config.autoencoder.steps(count),
        )
        return autoencoder.Problem(
            self._model, statistics, count, steps, parts.loss, discriminator=parts.discriminator
        )

    def _train(self, loop: Loop) -> Results:
        config, corpus = self._config.autoencoder, self._corpus()
        images, seed = corpus.dataset.images, self._config.seed_for("autoencoder")
        feed = Feed({"images": images}, corpus.splits.train, config.batch_size, seed)
        examples = functools.partial(self._sample, _PRINCIPAL_VALUES // images[0].size)
        start = examples if config.start == "principal" else None
        run_phase(autoencoder, self._problem(), feed, loop, start)
        return {}
