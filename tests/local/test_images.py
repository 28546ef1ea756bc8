"""Images are keyed by content, encoded only when their rows are computed, and refused clearly."""

import base64
import io
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import pytest
import torch
import transformers

from continuum import BackendError, Graph, InvalidRequest, Session
from continuum.backends.local.chat.vision import Vision
from continuum.backends.local.engine.earlier import EarlierReplies
from continuum.backends.local.runners.kernels import KernelRunner
from tests.support.models import IMAGE_MARKERS, VOCAB_SIZE
from tests.support.sessions import ECHO, Echo, cold, local_session, same_bits, user

ALL = {"max_tokens": 6, "ignore_eos": True, "logprobs": VOCAB_SIZE + len(IMAGE_MARKERS)}
TOLERANCE = 2e-3
BEFORE = "Look closely at the following picture. "
IMAGE_START = len("<user\n") + len(BEFORE) + 1  # a token for each byte and each marker


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def square(colour):
    """It fills 16 tokens."""
    return encoded(PIL.Image.new("RGB", (32, 32), colour))


def noise(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return encoded(PIL.Image.fromarray(pixels))


def data_url(content):
    return "data:image/png;base64," + base64.b64encode(content).decode()


def picture(source):
    return {"type": "image_url", "image_url": {"url": source}}


def ask(*parts):
    texts = ({"type": "text", "text": p} if isinstance(p, str) else p for p in parts)
    return user([part if isinstance(part, dict) else picture(part) for part in texts])


@pytest.fixture(scope="module")
def seeing(seeded):
    return seeded("qwen3_5", images=True)


@pytest.fixture
def encodings(monkeypatch):
    """The images that the tower has been run on."""
    seen, encode = [], Vision.encode
    monkeypatch.setattr(
        Vision, "encode", lambda self, image: seen.append(image.content) or encode(self, image)
    )
    return seen


def expected_logprobs(model, parts, reply_tokens):
    """Made by `transformers` alone, from the processor to the positions."""
    folder = model.removeprefix("hf:")
    images = [PIL.Image.open(io.BytesIO(part)) for part in parts if isinstance(part, bytes)]
    inputs = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)(
        images=images, return_tensors="pt"
    )
    sizes, (start, pad, end) = iter(inputs["image_grid_thw"].prod(-1) // 4), IMAGE_MARKERS
    text = "".join(p if isinstance(p, str) else start + pad * int(next(sizes)) + end for p in parts)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(user(text), add_generation_prompt=True)["input_ids"]
    ids = torch.tensor([prompt + reply_tokens])
    reference = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
    kinds = (ids == tokenizer.convert_tokens_to_ids(pad)).int()
    kinds[0, len(prompt) :] = 0
    with torch.no_grad():
        logits = reference(input_ids=ids, mm_token_type_ids=kinds, **inputs).logits
    return logits[0].log_softmax(-1).numpy()


@pytest.mark.parametrize(
    ("family", "kernels"), [("qwen3_5", "cpu"), ("qwen3_5_moe", "cpu"), ("qwen3_5", "reference")]
)
def test_a_prompt_with_images_matches_transformers_at_every_position(
    seeded, family, kernels, monkeypatch
):
    rows, run = [], KernelRunner.run

    def run_for_every_row(runner, chunks, threads):
        (chunk,) = chunks
        logits = run(runner, [chunk._replace(num_logits=len(chunk.tokens))], threads)
        rows.append(logits)
        return logits[len(logits) - chunk.num_logits :]

    monkeypatch.setattr(KernelRunner, "run", run_for_every_row)
    # Wide, tall and adjacent; one to be scaled down and one up; and cut by the chunks' ends.
    parts = [
        "Compare ",
        noise(70, 27),
        noise(20, 50, 1),
        " with ",
        noise(200, 170),
        noise(5, 7),
        ".",
    ]
    model = seeded(family, images=True)
    reply = local_session(kernels=kernels, step_tokens=48, draft=None).chat(
        ask(*parts), model=model, **ALL
    )

    actual = torch.from_numpy(np.concatenate(rows)).log_softmax(-1).numpy()
    expected = expected_logprobs(model, parts, reply.tokens[:-1])
    assert len(expected) == reply.step.total_tokens + 5 > 400
    assert np.abs(actual - expected).max() < TOLERANCE


def test_reuse_stops_where_a_blue_square_takes_the_place_of_a_red_one(seeing):
    session = local_session()
    red, blue = (
        session.chat(ask(BEFORE, square(colour), "Colour?"), model=seeing, **ALL)
        for colour in ("red", "blue")
    )
    assert (blue.step.matched_len, blue.step.prefix_hit_len) == (IMAGE_START, IMAGE_START)
    assert blue.logprobs != red.logprobs
    assert same_bits(blue, cold(ask(BEFORE, square("blue"), "Colour?"), seeing, **ALL))


def test_of_two_adjacent_images_the_first_is_still_shared(seeing, encodings):
    session = local_session()
    session.chat(ask(BEFORE, square("red"), square("green")), model=seeing, **ALL)
    messages = ask(BEFORE, square("red"), square("blue"))
    reply = session.chat(messages, model=seeing, **ALL)
    assert reply.step.prefix_hit_len == IMAGE_START + 16 + 2
    assert encodings == [square("red"), square("green"), square("blue")]
    assert same_bits(reply, cold(messages, seeing, **ALL))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_an_image_in_a_reused_prefix_is_not_encoded_again_even_after_a_restart(
    seeded, family, encodings, tmp_path
):
    model, image, asked = seeded(family, images=True), noise(160, 160), []
    for questions in (["What is it?", "Where is it?"], ["How old is it?"]):
        with Session.open(tmp_path / "a.db") as session:
            for question in questions:
                messages = ask(BEFORE, image, question)
                asked.append((messages, session.chat(messages, model=model, **ALL)))
    assert encodings == [image]  # though it spans two chunks
    assert [reply.step.prefix_hit_len for _, reply in asked] == [0, *[IMAGE_START + 400] * 2]
    assert all(same_bits(reply, cold(messages, model, **ALL)) for messages, reply in asked)


def test_an_image_is_not_reused_where_torch_may_round_otherwise(seeing, monkeypatch):
    session, messages = local_session(), ask(BEFORE, square("red"))
    session.chat(messages, model=seeing, **ALL)
    count = torch.get_num_threads()
    monkeypatch.setattr(torch, "get_num_threads", lambda: count + 1)
    assert session.chat(messages, model=seeing, **ALL).step.prefix_hit_len == IMAGE_START


def test_a_later_turn_resumes_past_the_image_at_the_right_positions(seeing, encodings):
    session, history = local_session(), ask(BEFORE, noise(64, 24))
    first = session.chat(history, model=seeing, **ALL)
    history += [{"role": "assistant", "content": "Noise."}, *ask("And this?", noise(24, 64))]
    second = session.chat(history, model=seeing, **ALL)
    assert second.step.prefix_hit_len >= first.step.total_tokens - 1
    assert encodings == [noise(64, 24), noise(24, 64)]
    assert same_bits(second, cold(history, seeing, **ALL))


def test_drafts_after_an_image_change_no_bit(seeing, monkeypatch):
    messages, options = ask(BEFORE, noise(64, 24)), {**ALL, "max_tokens": 30}
    expected = cold(messages, seeing, **options)
    monkeypatch.setattr(EarlierReplies, "closest", lambda *arguments: [expected.tokens])
    reply = local_session().chat(messages, model=seeing, **options)
    assert same_bits(reply, expected) and reply.step.accepted_tokens > 15


def test_a_graph_encodes_one_image_once_for_all_its_questions(seeing, encodings):
    graph, questions = Graph(), ["What?", "Where?", "When?"]
    image = graph.input("image")
    for question in questions:
        graph.output(
            graph.llm(question, ask(BEFORE, picture(image), question), model=seeing, **ALL)
        )
    replies = local_session().run(graph, {"image": noise(80, 80)})
    assert len(encodings) == 1
    assert sorted(reply.step.prefix_hit_len > IMAGE_START + 100 for reply in replies) == [0, 1, 1]
    for question, reply in zip(questions, replies, strict=True):
        assert same_bits(reply, cold(ask(BEFORE, noise(80, 80), question), seeing, **ALL))


def test_replies_do_not_depend_on_the_batch_or_on_being_preempted(seeded):
    model = seeded("qwen3_5_moe", images=True)
    prompts = [ask(BEFORE, noise(24 + 8 * n, 40, n), "?") for n in range(5)] + [user("No image")]
    # So hot that replies hold the image's placeholder too.
    options = {**ALL, "max_tokens": 150, "logprobs": 3, "temperature": 50, "seed": 2}
    session = local_session(memory="600kB", step_tokens=16)
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(lambda each: session.chat(each, model=model, **options), prompts))
    assert session.cache().coordinators()[0].num_preempted > 0
    assert all(VOCAB_SIZE + 1 in reply.tokens[:40] for reply in replies)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert same_bits(reply, cold(prompt, model, **options))
    session.cache().audit()


def test_bytes_a_file_and_a_data_url_are_one_request_until_the_file_changes(seeing, tmp_path):
    (file := tmp_path / "square.png").write_bytes(square("red"))
    with Session.open(tmp_path / "a.db", model=seeing, **ALL) as session:
        sources = (square("red"), file, data_url(square("red")))
        steps = [session.chat(ask(BEFORE, picture(source))).step for source in sources]
        file.write_bytes(square("blue"))
        changed = session.chat(ask(BEFORE, file)).step
    assert [step.served_by for step in steps] == ["backend", "memo", "memo"]
    assert steps[1].matched_len == steps[1].total_tokens == steps[0].total_tokens
    assert (changed.served_by, changed.matched_len) == ("backend", IMAGE_START)


def test_any_backend_gets_bytes_as_a_data_url_and_the_callers_messages_stay():
    echo, jpeg = Echo(lambda request: "ok"), encoded(PIL.Image.new("RGB", (8, 8)), "JPEG")
    Session("s", echo.backends).chat(messages := ask(jpeg), model=ECHO)
    url = "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()
    assert (echo.calls[0].messages, messages) == (ask(picture(url)), ask(jpeg))


def test_an_image_is_read_as_a_viewer_shows_it(seeing):
    def seen(content):
        return cold(ask(content), seeing, **ALL).logprobs

    upright, exif = PIL.Image.open(io.BytesIO(noise(16, 40))), PIL.Image.Exif()
    exif[PIL.Image.ExifTags.Base.Orientation] = 6
    assert seen(encoded(upright.rotate(90, expand=True), exif=exif)) == seen(noise(16, 40))
    assert seen(encoded(PIL.Image.new("RGBA", (32, 32), (255, 0, 0, 0)))) == seen(square("white"))
    assert seen(encoded(PIL.Image.new("I;16", (32, 32), 0x8080))) == seen(square("#808080"))


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (lambda: noise(64, 64)[:-2000], r"content\[1\] is broken.*truncated"),
        (lambda: b"plain text", "not one of PNG, JPEG"),
        (lambda: picture(data_url(encoded(PIL.Image.new("L", (8, 8)), "TIFF"))), "not one of PNG"),
        (lambda: picture("data:image/png;base64,@@"), "not valid base64"),
        (lambda: encoded(PIL.Image.new("1", (8000, 7000))), "limit of 50,000,000 pixels"),
        (lambda: encoded(PIL.Image.new("1", (14000, 14000))), "limit of 50,000,000 pixels"),
        (lambda: square("red") + bytes(20 * 10**6), "limit of 20 MB"),
        (lambda: picture(data_url(bytes(21 * 10**6))), "limit of 20 MB"),
        (lambda: noise(900, 2), "900 by 2 pixels.*aspect ratio"),
        (lambda: picture("https://example.invalid/a.png"), "fetches nothing"),
        (lambda: picture(__file__), "reads no file that is named as text"),
        (lambda: picture(7), "an image part needs"),
        (lambda: {"type": "input_audio"}, "'input_audio'; this model reads only text and image"),
        (lambda: IMAGE_MARKERS[1], "2 image placeholders for 1 images"),
    ],
)
def test_a_bad_image_is_refused_by_name_before_anything_is_encoded(seeing, encodings, part, cause):
    with pytest.raises(InvalidRequest, match=cause):
        cold(ask(square("red"), part()), seeing)
    assert not encodings


def test_images_that_cannot_be_found_or_fitted_are_refused(seeing, seeded, tmp_path):
    with pytest.raises(InvalidRequest, match=r"content\[0\] cannot be read.*missing\.png"):
        cold(ask(tmp_path / "missing.png"), seeing)
    with pytest.raises(InvalidRequest, match=r"image in messages\[0\].content\[10\].*context"):
        cold(ask(*[noise(160, 160)] * 50), seeing)
    with pytest.raises(InvalidRequest, match="this model reads only text"):
        cold(ask(square("red")), seeded("qwen3_5"))
    folder = shutil.copytree(seeing.removeprefix("hf:"), tmp_path / "model")
    (folder / "preprocessor_config.json").unlink()
    with pytest.raises(InvalidRequest, match=r"lacks preprocessor_config\.json"):
        cold(ask(square("red")), f"hf:{folder}")


def test_an_image_that_fails_in_the_engine_fails_its_own_call_alone(seeing, monkeypatch):
    def fail(vision, image):
        raise MemoryError("no room for it")

    session, options = local_session(), {**ALL, "max_tokens": 2000, "logprobs": 1}
    stream = session.stream(user("Go on"), model=seeing, **options)
    next(iter(stream))
    monkeypatch.setattr(Vision, "encode", fail)
    with pytest.raises(BackendError, match="no room for it"):
        session.chat(ask(square("red")), model=seeing)
    list(stream)
    assert len(stream.reply.tokens) == 2000
    assert session.cache().budget.num_leased == 0
