"""The exported page in Chromium, against a live server, on tiny random weights."""

import contextlib
import hashlib
import io
import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms
from starlette.staticfiles import StaticFiles
from support import command, serving, tiny_light, write_photos, write_stranger

import specpriv_jax
from specpriv_jax.client import Client
from specpriv_jax.client.preprocess import Preprocessing
from specpriv_jax.data import sprites
from specpriv_jax.deploy.server.app import create_app
from specpriv_jax.deploy.server.browsers import CONTENT_SECURITY_POLICY

RUNTIME = Path(__file__).parents[2] / "node_modules/onnxruntime-web"
MARKUP = "<img src=x id=injected>"
BOTH = ["warm", "bright"]
RELEASES = {
    "noisy": {"kind": "concepts", "concepts": [0, 1, 2, 3, 4, 5], "epsilon": 0.5},
    "noisier": {"kind": "concepts", "concepts": [0, 1, 2, 3, 4], "epsilon": 0.4},
    "many": {"kind": "concepts", "concepts": list(range(9))},
    "scrubbed": {"kind": "scrubbed", "hide": "striped"},
}


@pytest.fixture(scope="module")
def browser():
    found = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    missing = pytest.fail if os.getenv("SPECPRIV_REQUIRE_BROWSER") else pytest.skip
    if not found:
        missing("The page's tests need Chromium or Chrome on the PATH.")
    if not RUNTIME.is_dir():
        missing("The page's tests need onnxruntime-web: run `npm ci --ignore-scripts`.")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found)


@pytest.fixture(scope="module")
def home(browser, trained, tmp_path_factory):
    """An export of each kind of release, by its name."""
    home = tmp_path_factory.mktemp("page")
    labels = write_photos(home / "photos", 400) / "labels.csv"
    rows = labels.read_text().replace(".png,1,", f".png,{MARKUP},").replace(".png,0,", ".png,cold,")
    labels.write_text(rows)
    settings, run = tiny_light(home / "net"), home / "run"
    specpriv_jax.train(
        settings, run, data=home / "photos", task="warm", overrides={"releases": RELEASES}
    )
    joint = dict.fromkeys(["indicator", "concepts", *RELEASES])
    specpriv_jax.train({"releases": joint}, run, task=BOTH)
    web = {"web": True, "web_runtime": RUNTIME, "force": True}
    for release in ("indicator", "concepts", *RELEASES):
        specpriv_jax.export(run, home / release, task="warm", release=release, **web)
    specpriv_jax.export(run, home / "joint", task=BOTH, **web)
    specpriv_jax.export(trained, home / "tuned", release="tuned", **web)
    flags = ["--task", "warm", "--unknown", "--web", "--web-runtime", RUNTIME / "dist"]
    assert command("export", run, "--out", home / "projected", *flags) == 0
    return home


class Site:
    """One address, behind which the export can change or stop. It notes every request."""

    def __init__(self, home):
        self.home, self.requests = home, []

    def deploy(self, *names, **options):
        folders = (self.home / name / "server" for name in names)
        self.app = create_app(*folders, web=self.home / names[0] / "web", **options)

    @property
    def uploads(self):
        return [body for method, _, body in self.requests if method == "POST"]

    async def __call__(self, scope, receive, send):
        message = await receive()
        target = scope["path"] + scope["query_string"].decode()
        self.requests.append((scope["method"], target, message.get("body")))
        pending = [message]

        async def again():
            return pending.pop() if pending else await receive()

        await self.app(scope, again, send)


@pytest.fixture
def site(home):
    site = Site(home)
    with contextlib.ExitStack() as stack:
        site.url, site.stop = f"http://127.0.0.1:{stack.enter_context(serving(site))}", stack.close
        yield site


@pytest.fixture
def page(browser, site):
    with browser.new_context(viewport={"width": 360, "height": 720}) as context:
        faults, page = [], context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        yield page
    assert not faults


def visit(page, site, *names, **options):
    if names:
        site.deploy(*names, **options)
    page.goto(site.url)
    page.wait_for_selector("#progress", state="hidden")


def choose(page, file):
    """The bytes that the page shows, or else its message."""
    page.set_input_files("#file", file)
    page.wait_for_selector("#review:not([hidden]), #problem:not(:empty)")
    return page.inner_text("#problem") or shown(page)


def shown(page):
    return bytes.fromhex(page.inner_text("#bytes"))


def send(page):
    """The answers that the page shows, or else its message."""
    page.click("#send")
    page.wait_for_selector("#result:not([hidden]), #problem:not(:empty)")
    return page.inner_text("#problem") or page.locator(".answer b").all_inner_texts()


def photo(home, number=0):
    return home / f"photos/{number:03}.png"


@pytest.mark.parametrize("name", ["projected", "concepts", "joint", "tuned"])
def test_it_shows_and_sends_the_python_clients_bytes_and_nothing_else(
    home, site, page, name, tmp_path
):
    files = [photo(home, number) for number in range(6)]
    if name == "tuned":  # the autoencoder's, which takes grey
        files = [tmp_path / f"{number}.png" for number in range(6)]
        for file, pixels in zip(files, sprites.read(35, 300).images(), strict=False):
            Image.fromarray(pixels.squeeze()).convert("RGB").save(file)
    visit(page, site, name)
    client, addresses = Client(home / name / "client"), []
    page.context.on("request", lambda request: addresses.append(request.url))
    for file in files:
        site.requests.clear()
        upload = choose(page, file)
        assert upload == client.protect(file) and not site.requests
        assert f"{file.stat().st_size:,} bytes" in page.inner_text("#photo-size")
        labels = send(page)
        assert site.requests == [("POST", "/v1/predict", upload)]
        answer = client.send(upload, site.url)
        assert labels == [x["label"] for x in answer.get("answers", {"": answer}).values()]
    assert {x for x in addresses if not x.startswith("blob:")} == {f"{site.url}/v1/predict"}
    assert len({client.protect(file) for file in files}) > 1 and not page.query_selector(
        "#injected"
    )
    assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize("name", ["indicator", "scrubbed"])
def test_other_kinds_send_the_python_clients_values(home, site, page, name):
    visit(page, site, name)
    client = Client(home / name / "client")
    for file in (photo(home, 0), photo(home, 1)):
        sent = client._format.unpack(choose(page, file))
        np.testing.assert_allclose(sent, client.encode(file), atol=0.01)
        assert send(page) == [client.predict(file, site.url)["label"]]


def test_files_as_people_save_them_give_the_python_clients_pixels(home, site, page, tmp_path):
    program = """async ([bytes, preprocessing]) => {
        const {readPhoto} = await import("./specpriv/photos.js");
        return [...(await readPhoto(new Blob([new Uint8Array(bytes)]), preprocessing)).pixels];
    }"""
    picture = Image.open(photo(home, 2))
    picture.paste("green", (0, 0, 20, 10))
    for turn in range(1, 9):
        (exif := Image.Exif())[0x0112] = turn
        picture.save(tmp_path / f"turned-{turn}.jpg", exif=exif, quality=95)
    picture.resize((1320, 1100)).save(tmp_path / "large.jpg", exif=exif, quality=95)
    picture.convert("L").save(tmp_path / "grey.jpg")
    picture.convert("P").save(tmp_path / "palette.gif")
    picture.save(tmp_path / "lossless.webp", lossless=True)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"-XYZ").replace(b"bXYZ", b"rXYZ").replace(b"-XYZ", b"bXYZ")
    picture.save(tmp_path / "profile.png", icc_profile=swapped)
    picture.putalpha(Image.linear_gradient("L").resize(picture.size))
    picture.save(tmp_path / "clear.png")
    visit(page, site, "indicator")
    for file, version in itertools.product(sorted(tmp_path.iterdir()), (1, 2)):
        preprocessing = Preprocessing(32, 3, 0.9, 0.4, version)
        found = page.evaluate(program, [[*file.read_bytes()], vars(preprocessing)])
        error = np.abs(np.array(found) - preprocessing(file).ravel()).mean()
        # Pillow before 13 rounds a tall photo otherwise.
        assert error < (1.5 if file.stem in ("large", "profile", "clear") else 0.3), file.name


def test_by_keyboard_alone_a_concept_is_withheld_and_stays_so(home, site, page):
    visit(page, site, "concepts")
    client = Client(home / "concepts/client")
    files = [photo(home, n) for n in range(20) if client.encode(photo(home, n))[0]]
    concept = client.explain(files[0])["concepts"][0]
    withholding = Client(home / "concepts/client", withhold=[concept["id"]])
    for _ in range(2):  # past the link to the statement
        page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.labels[0].innerText").startswith("Choose a photo")
    assert choose(page, files[0]) != withholding.protect(files[0])
    assert page.inner_text(f"#caption-{concept['id']}") == concept["caption"]
    page.keyboard.press("Tab")
    page.keyboard.press("Space")
    assert page.get_by_role("checkbox", name=f"Withhold concept {concept['id']}").first.is_checked()
    page.get_by_text(f"Concept {concept['id']}: withheld").wait_for()
    for _ in client.encode(files[0]):
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.wait_for_selector("#result-title:focus")
    assert site.uploads == [shown(page)] == [withholding.protect(files[0])]
    assert choose(page, files[1]) == withholding.protect(files[1])
    assert "<img" in page.inner_text("main") and not page.query_selector("#injected")


def test_of_many_concepts_the_absent_ones_are_folded_away(home, site, page):
    visit(page, site, "many")
    for file in (photo(home, 0), photo(home, 1)):
        choose(page, file)
        concepts = Client(home / "many/client").explain(file)["concepts"]
        visible = [page.is_visible(f"#concept-{x['id']}") for x in concepts]
        assert visible == [x["value"] > 0 for x in concepts] and not all(visible)


def test_a_dropped_photo_is_read_and_an_unfamiliar_one_cannot_be_sent(home, site, page, tmp_path):
    visit(page, site, "projected")
    drop = """bytes => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(bytes)], "photo"));
        document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
    }"""
    page.evaluate(drop, list(photo(home).read_bytes()))
    page.wait_for_selector("#review")
    assert shown(page) == Client(home / "projected/client").protect(photo(home))
    assert choose(page, write_stranger(tmp_path / "stranger.png")) == b""
    assert "unfamiliar" in page.inner_text("#review-title") and not page.is_visible("#send")
    page.evaluate("document.getElementById('sending').requestSubmit()")
    choose(page, photo(home))
    assert not site.uploads


def test_a_photo_has_one_draw_across_visits_tabs_and_tags(home, site, page, tmp_path):
    visit(page, site, "noisy")
    client, files = Client(home / "noisy/client"), [photo(home, n) for n in range(8)]
    draws = [choose(page, file) for file in files]
    true = [client.encode(file).tolist() for file in files]
    assert [client._format.unpack(x).tolist() for x in draws] != true
    visit(other := page.context.new_page(), site)
    assert [choose(other, file) for file in files] == draws
    Image.open(files[0]).save(tmp_path / "tagged.png", dpi=(300, 300))
    assert choose(page, tmp_path / "tagged.png") == draws[0]
    send(page)
    page.get_by_role("checkbox").first.check()
    page.get_by_text("Concept 0: withheld").wait_for()
    send(page)
    whole, rest = map(client._format.unpack, site.uploads)
    assert site.uploads[0] == draws[0] and rest.tolist() == [0, *whole[1:]]


def test_a_new_export_gets_no_second_draw_and_no_more_bits_unasked(home, site, page):
    visit(page, site, "noisy")
    choose(page, photo(home, 0))
    send(page)
    choose(page, photo(home, 1))  # only looked at, which spends nothing
    visit(page, site, "noisier")
    choose(page, photo(home, 0))
    assert "earlier version" in send(page) and len(site.uploads) == 1
    choose(page, photo(home, 1))
    assert isinstance(send(page), list)
    for name, cause in [("noisy", "bit(s)"), ("projected", "does not randomise")]:
        visit(page, site, name)
        assert cause in page.inner_text("#problem") and not page.is_visible("#chooser")
    page.click("#allow")
    assert isinstance(choose(page, photo(home)), bytes)


def test_a_ledger_of_version_1_is_still_read(home, site, page):
    """The records are written out here, as a browser may hold them. Never adapt them."""
    program = """([name, policy, upload]) => new Promise((resolve) => {
        const request = indexedDB.open("specpriv-ledger", 1);
        request.onupgradeneeded = () => {
            const entry = {policy, bits: 6, epsilon: 0.5, servers: []};
            entry.upload = new Uint8Array(upload);
            request.result.createObjectStore("names").put("first name", name);
            request.result.createObjectStore("photos").put([entry], "first name");
        };
        request.onsuccess = () => resolve(request.result.close());
    })"""
    manifest = json.loads((home / "noisy/web/manifest.json").read_text())
    fields = [manifest["upload"][x] for x in ("policy_hash", "length", "radices", "epsilon")]
    concepts = [{"id": concept, "levels": levels} for concept, *levels in manifest["concepts"]]
    policy = json.dumps([*fields, concepts], separators=(",", ":"))
    drawn = Client(home / "noisy/client").protect(photo(home))
    visit(page, site, "noisy")
    page.evaluate(program, [hashlib.sha256(photo(home).read_bytes()).hexdigest(), policy, [*drawn]])
    assert choose(page, photo(home)) == drawn


def test_without_storage_nothing_is_sent_under_an_epsilon(home, site, page):
    page.add_init_script("indexedDB.open = () => { throw new DOMException('', 'SecurityError'); }")
    visit(page, site, "noisy")
    assert "Nothing was sent" in choose(page, photo(home)) and not page.is_visible("#send")


def test_the_module_serves_another_site_and_enforces_its_users_limits(home, site, page):
    program = """async ([server, bytes, options]) => {
        const {Client} = await import("./specpriv/client.js");
        try {
            const client = await Client.open(".", {server, ...options});
            const photo = await client.encode(new Blob([new Uint8Array(bytes)]));
            return (await client.predict(photo, options)).top.length;
        } catch (error) { return error.code; }
    }"""
    own = shutil.copytree(home / "noisy/web", site.home / "own-site", dirs_exist_ok=True)
    (own / "index.html").write_text("<!doctype html>")
    site.app, content = StaticFiles(directory=own, html=True), list(photo(home).read_bytes())
    page.goto(site.url)
    for origins, cases in [
        ([], [({}, "unreachable")]),
        (
            [site.url],
            [
                ({"maxBits": 1}, "limit"),
                ({"maxEpsilon": 0.4}, "limit"),
                ({"totalBits": 1}, "limit"),
                ({"totalEpsilon": 0.4}, "limit"),
                ({"maxBits": "9"}, "usage"),
                ({"withhold": ["0"]}, "usage"),
                ({"maxEpsilon": 0.5, "totalEpsilon": 0.5}, 2),
            ],
        ),
    ]:
        with serving(create_app(home / "noisy/server", origins=origins)) as port:
            for options, expected in cases:
                arguments = [f"http://127.0.0.1:{port}", content, options]
                assert page.evaluate(program, arguments) == expected, options


def test_the_encoder_is_kept_for_the_next_visit_and_checked(home, site, page):
    visit(page, site, "projected")
    first = {target for _, target, _ in site.requests}
    site.requests.clear()
    visit(page, site)
    large = {"/encoder.onnx", "/specpriv/runtime/ort.gzip"}
    assert large <= first and not large & {target for _, target, _ in site.requests}
    assert isinstance(choose(page, photo(home)), bytes)
    shutil.copytree(home / "tuned", home / "damaged")
    (home / "damaged/web/encoder.onnx").write_text("<html>Not found</html>")
    page.evaluate("localStorage.clear()")
    visit(page, site, "damaged")
    assert "encoder.onnx arrived damaged" in page.inner_text("#problem") and page.is_visible(
        "#reload"
    )


def test_a_graph_that_never_answers_is_stopped(home, site, page):
    worker = "onmessage = ({data}) => data.runtime && postMessage({values: []})"
    page.context.route(
        "**/worker.js", lambda route: route.fulfill(body=worker, content_type="text/javascript")
    )
    page.clock.install()
    visit(page, site, "projected")
    page.clock.fast_forward(70_000)
    assert "encoder failed" in choose(page, photo(home)) and page.is_visible("#reload")


def test_the_policy_keeps_the_page_to_its_own_origin(home, site, page):
    assert f'content="{CONTENT_SECURITY_POLICY}"' in (home / "projected/web/index.html").read_text()
    visit(page, site, "projected")
    site.requests.clear()
    elsewhere = site.url.replace("127.0.0.1", "localhost")
    program = "url => fetch(url, {mode: 'no-cors'}).then(() => 'fetched', () => 'blocked')"
    assert [page.evaluate(program, url) for url in (elsewhere, site.url)] == ["blocked", "fetched"]
    assert len(site.requests) == 1
    page.click("text=Privacy statement")
    page.wait_for_url("**/statement.html")  # until it has loaded, with its stylesheet
    assert page.evaluate("getComputedStyle(document.body).margin") == "0px"
    assert "MIT License" in page.inner_text("main")


def saved(picture, form, **options):
    picture.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def test_each_bad_file_gets_a_plain_message_and_the_page_goes_on(home, site, page):
    visit(page, site, "projected")
    picture = Image.open(photo(home))
    for name, content, cause in [
        ("notes.txt", b"words", "not a photo"),
        ("empty", b"", "not a photo"),
        ("scan.tiff", saved(picture, "TIFF"), "cannot read"),
        ("phone.HEIC", b"\0\0\0\x18ftypheic", "cannot read"),
        ("cut.jpg", saved(picture.resize((400, 400)), "JPEG")[:3000], "cannot read"),
        ("huge.png", saved(Image.new("1", (9000, 9000)), "PNG"), "over 65 megapixels"),
        ("long.png", saved(Image.new("1", (20_000, 2)), "PNG"), "pixels a side"),
    ]:
        assert isinstance(choose(page, photo(home)), bytes)
        kind = "image/jpeg" if name.endswith("jpg") else "application/octet-stream"
        assert cause in choose(page, {"name": name, "mimeType": kind, "buffer": content}), name
        assert not page.is_visible("#send")


def test_a_token_a_rollout_an_outdated_page_and_a_stopped_server(home, site, page):
    visit(page, site, "projected", token="open sesame")
    choose(page, photo(home))
    assert "access token" in send(page)
    page.keyboard.type("open sesame")
    answer = send(page)
    site.deploy("tuned", "projected")
    assert isinstance(answer, list) and send(page) == answer
    site.deploy("tuned")
    assert "out of date" in send(page) and page.is_visible("#reload")
    site.stop()
    assert "cannot be reached" in send(page) and len(set(site.uploads)) == 1


@pytest.mark.parametrize(
    "body", [{"label": MARKUP + "!", "scores": [1, 0]}, {"label": "cold", "scores": [1]}, None]
)
def test_an_answer_that_is_none_is_refused(home, site, page, body):
    visit(page, site, "projected")
    page.route("**/v1/predict", lambda route: route.fulfill(body=json.dumps(body)))
    choose(page, photo(home))
    assert "did not give one of its possible answers" in send(page)


def test_a_page_is_served_only_with_its_own_export(home, capsys):
    assert command("serve", home / "tuned/server", "--web", home / "projected/web") == 2
    assert "another export" in capsys.readouterr().err
