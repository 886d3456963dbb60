"""The paper's encoder: a Fourier front end and a disentangling VAE, trained on the run's images."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from specpriv_jax.client.preprocess import Preprocessing
from specpriv_jax.data.sources import preprocessing_of
from specpriv_jax.data.splits import subsample
from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.engine.loop import Loop, run_phase
from specpriv_jax.engine.records import Results
from specpriv_jax.engine.stage import Stage, StageFolder
from specpriv_jax.errors import SpecprivError
from specpriv_jax.models.onnx_io.conversion import to_onnx
from specpriv_jax.nets import custom, probing
from specpriv_jax.paper import fourier
from specpriv_jax.paper.autoencoder import Autoencoder
from specpriv_jax.phases import autoencoder
from specpriv_jax.settings.checks import check_layers
from specpriv_jax.settings.schema import Config, EncoderConfig

if TYPE_CHECKING:
    from specpriv_jax.pipeline.group import Task

_STATISTICS_IMAGES = 2048
_PRINCIPAL_VALUES = 320_000_000  # pixel values that the principal start holds in memory


class Trained:
    """An `Encoder` with a decoder. Its settings are the section `autoencoder`."""

    decodes = True

    def __init__(self, task: "Task") -> None:
        self._task = task

    @staticmethod
    def claims(config: Config) -> bool:
        return config.encoder.source is None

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

    @staticmethod
    def most_dimensions(config: Config) -> int:
        return config.autoencoder.latent

    @property
    def stage(self) -> StageFolder:
        return self._task.run.stage("autoencoder")

    def plan(self) -> Stage:
        names = {}
        for part in ("encoder", "decoder", "loss"):
            if (given := getattr(self._task.supplied, part)) is not None:
                stored = self.stage.custom.get(part, "")
                names[part] = stored if custom.matches(stored, given) else custom.describe(given)
        sections = ("seed", "autoencoder")
        code = names | self._behaviours
        return Stage("autoencoder", self.stage, self._train, sections, code, shared=True)

    @property
    def advice(self) -> str:
        if self._task.config.preset == "folder":
            return (
                "The `folder` preset's autoencoder suits small, aligned pictures. For ordinary "
                "photos use the `photos` preset, which has a pretrained encoder."
            )
        return "Let it keep more, or train the autoencoder longer."

    @property
    def preprocessing(self) -> Preprocessing:
        return preprocessing_of(self._task.config.data)

    def images(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self._task.corpus.dataset.images[rows])

    def network(self) -> tuple[Autoencoder, Any]:
        return self._model, self._params

    def posterior(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return map_rows(self._model.encode, self._params, self._task.corpus.dataset.images, rows)

    def features(self, rows: np.ndarray) -> np.ndarray:
        return self._task.codes(rows)

    def export(self) -> bytes:
        def codes(images: jax.Array) -> jax.Array:
            return self._model.encode(self._params, images)[0]

        return to_onnx(codes, self._task.probes, ("images", "codes"))[0]

    @functools.cached_property
    def _model(self) -> Autoencoder:
        config, supplied = self._task.config, self._task.supplied
        size, channels = config.data.size, config.data.channels
        return Autoencoder(config.autoencoder, size, channels, supplied.encoder, supplied.decoder)

    @functools.cached_property
    def _params(self) -> Any:
        """The weights, provided that the modules at hand are those that they were trained in."""
        stage = self._task.current(self.stage)
        for part in ("encoder", "decoder"):
            stored, given = stage.custom.get(part), getattr(self._task.supplied, part)
            if stored is None and given is None:
                continue
            if stored is None or given is None or not custom.matches(stored, given):
                offered = "the built-in one" if given is None else custom.describe(given)
                raise SpecprivError(
                    f"{self._task.run.path} was trained with the {part} {stored or 'built in'}, "
                    f"not {offered}. A run stores no code: pass your own module as {part}=... "
                    "from Python."
                )
        if edited := probing.changed(stage.custom, self._behaviours):
            raise SpecprivError(
                f"The {edited[0]} is not what {self._task.run.path} was trained with: on fixed "
                "probes it gives other outputs. Pass the original, or train a new run."
            )
        return stage.params()

    @functools.cached_property
    def _behaviours(self) -> dict[str, str]:
        """What the user's own parts give on fixed probes, under made-up weights."""
        model, supplied, found = self._model, self._task.supplied, {}
        pictures = probing.pictures((model.size, model.size, model.channels))
        codes = probing.codes(model.latent, len(pictures))
        with jax.default_matmul_precision("highest"):
            if not model.built_in:
                statistics = fourier.fit(pictures)
                shapes = jax.eval_shape(lambda key: model.init(key, statistics), jax.random.key(0))
                params = probing.weights(shapes) | {"front_end": statistics}
            if supplied.encoder is not None:
                found["encoder"] = jax.jit(lambda x: model.encode(x, pictures))(params)
            if supplied.decoder is not None:
                found["decoder"] = [jax.jit(lambda x: model.render(x, codes))(params)]
            if loss := supplied.loss:
                images = pictures / np.float32(255)
                inputs = (images, 0.1 + 0.8 * images[::-1], codes, -np.abs(codes[::-1]))
                found["loss"] = [jax.jit(lambda x: loss(*x))(inputs)]
        return {f"{part}'s {probing.ENDING}": probing.behaviour(*x) for part, x in found.items()}

    def _train(self, loop: Loop) -> Results:
        task, config = self._task, self._task.config.autoencoder
        images, rows = task.corpus.dataset.images, task.corpus.splits.train

        def sample(count: int) -> np.ndarray:
            # With exact mirror pairs each principal axis is symmetric or antisymmetric, which
            # gathers a symmetric attribute into half as many dimensions.
            chosen = np.asarray(images[subsample(rows, count // (1 + config.flip))])
            return np.concatenate([chosen, chosen[:, :, ::-1]]) if config.flip else chosen

        statistics = fourier.fit(sample(_STATISTICS_IMAGES))
        steps, loss = config.steps(len(rows)), task.supplied.loss
        problem = autoencoder.Problem(self._model, statistics, len(rows), steps, loss)
        feed = Feed({"images": images}, rows, config.batch_size, task.seed("autoencoder"))
        examples = functools.partial(sample, _PRINCIPAL_VALUES // images[0].size)
        run_phase(
            autoencoder, problem, feed, loop, examples if config.start == "principal" else None
        )
        return {}
