"""What runs on the user's device. It needs only NumPy, Pillow and onnxruntime."""

from specpriv_jax.client.device import Client, UnfamiliarPhotoError
from specpriv_jax.client.ledger import Ledger

__all__ = ["Client", "Ledger", "UnfamiliarPhotoError"]
