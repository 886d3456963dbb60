"""The tables of docs/results-speed.md."""

from stored_reports import Rows, load, names

STEPS = {
    "reference": "Reference beta-VAE",
    "indicator": "Indicator",
    "tcvae_gan": "beta-TCVAE and GAN",
    "resnet18": "ResNet-18",
}
SERVING = {
    "ready_seconds": ("A new process imports the client and opens the bundle (s)", 2),
    "image_ms": ("From a 64x64 image to its upload (ms)", 1),
    "jpeg_ms": ("From a 12-megapixel JPEG file to its upload (ms)", 0),
    "bundle_mb": ("`client/` (MB)", 1),
    "requests_per_second": ("Requests a second, from 32 clients", 0),
    "errors": ("Errors", 0),
}


def steps() -> Rows:
    figures = load("train_step")
    yield (
        *("Step", "Here", "PyTorch: default layout", "Channels-last", "Compiled", "Ratio"),
        f"Share of {figures['matmul_gflops']:.0f} GFLOP/s",
    )
    for key, title in STEPS.items():
        case, twins = figures[key], figures[key]["torch_variants_ms"]
        variants = ("default_layout", "channels_last", "compiled")
        theirs = (f"{twins[name]:,.0f}" if name in twins else "" for name in variants)
        share = f"{case['share_of_matmul_rate']:.0%}"
        yield title, f"{case['jax_ms']:,.0f}", *theirs, f"{case['ratio']:.2f}", share


def encoders() -> Rows:
    yield "Network", "Here", "PyTorch's best", "Ratio", "Largest difference of a feature"
    for source, found in load("encoder").items():
        if isinstance(found, dict):
            times = (f"{found[key]:.1f}" for key in ("jax_ms", "torch_ms"))
            yield source, *times, f"{found['ratio']:.2f}", f"{found['largest_difference']:.0e}"


def serving() -> Rows:
    bundles = {name.removeprefix("serving-"): load(name) for name in names("serving-*")}
    yield "", *(f"`{name}`" for name in bundles)
    for key, (title, digits) in SERVING.items():
        yield title, *(f"{found[key]:,.{digits}f}" for found in bundles.values())
    latencies = (found["latency_ms_50_99"] for found in bundles.values())
    yield "Latency: median, 99th percentile (ms)", *(f"{a:.0f}, {b:.0f}" for a, b in latencies)
    yield "The server's memory (MB)", *(f"{max(x['memory_mb']):.0f}" for x in bundles.values())


TABLES = {table.__name__: table for table in (steps, encoders, serving)}
