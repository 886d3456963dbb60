import types

import numpy as np
from PIL import Image

from specpriv_jax.client.preprocess import Preprocessing
from specpriv_jax.deploy.protecting import protect_files

VIEWS = {"grey": (4, 4, 1), "colour": (6, 5, 3)}


def test_long_names_get_their_own_uploads_and_a_view_for_each_task(tmp_path):
    def for_task(name):
        return types.SimpleNamespace(
            restore=lambda x: x[..., None, None] * np.ones(VIEWS[name])[None] / 255
        )

    run = types.SimpleNamespace(
        tasks=tuple(VIEWS),
        for_task=for_task,
        preprocess=Preprocessing(8, 1),
        protect=lambda images: images[:, 0, 0],
        to_bytes=np.ndarray.tobytes,
        from_bytes=lambda upload: np.frombuffer(upload, np.uint8),
    )
    files = [tmp_path / f"{'é' * 125}{shade}.png" for shade in range(3)]
    for shade, file in enumerate(files):
        Image.new("L", (8, 8), shade).save(file)
    assert protect_files(run, [tmp_path / "gone.png", *files], tmp_path / "out") == 1
    uploads = {path.read_bytes(): path for path in (tmp_path / "out").glob("*.upload")}
    assert sorted(uploads) == [b"\0", b"\1", b"\2"]
    expected = np.full((6, 9, 3), 2)
    expected[4:, :4] = 255
    np.testing.assert_array_equal(Image.open(uploads[b"\2"].with_suffix(".png")), expected)
