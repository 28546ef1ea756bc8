"""`ollama:` models, and a chat template that the user gives."""

import json

import pytest

from continuum import InvalidRequest, Session
from continuum.backends import FunctionBackend, LocalBackend
from continuum.reporting.analysis import analyze
from tests.support.commands import continuum, write_log
from tests.support.gguf import add_blob, add_to_ollama, write_gguf
from tests.support.models import CHATML
from tests.support.sessions import EXACT, cold, local_session, registry, same_bits, tokens, user

TINY = "registry.ollama.ai/library/tiny/latest"
TERSE = "{% for m in messages %}{{ m.content }}{% endfor %}>"


@pytest.fixture(scope="module")
def file(dense, tmp_path_factory):
    return write_gguf(dense, tmp_path_factory.mktemp("gguf") / "m.gguf")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "models"))
    return tmp_path / "models"


@pytest.mark.parametrize(
    ("place", "name"),
    [
        (TINY, "tiny"),
        (TINY, "library/Tiny:latest"),
        (TINY, "registry.ollama.ai/library/tiny"),
        ("registry.ollama.ai/library/tiny/1b-q4_K_M", "tiny:1b-q4_k_m"),
        ("registry.ollama.ai/someone/tiny/latest", "someone/tiny"),
        ("hf.co/Org/Tiny-GGUF/Q4_K_M", "hf.co/Org/Tiny-GGUF:Q4_K_M"),
    ],
)
def test_a_model_is_found_under_the_names_that_ollama_takes(folder, file, dense, place, name):
    add_to_ollama(folder, place, file, template="{{ .Prompt }}", license="MIT", projector="x")
    reply = Session("test").chat(user("Hi"), model=f"ollama:{name}", **EXACT)
    assert same_bits(reply, cold(user("Hi"), dense, **EXACT))


def test_the_users_own_folder_is_the_default(tmp_path, file, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    add_to_ollama(tmp_path / ".ollama" / "models", TINY, file)
    assert Session("test").identify("ollama:tiny").startswith("ollama:")


def test_the_newer_index_wins_and_may_list_variants_and_parts(folder, file, seeded, tmp_path):
    session, other = local_session(), seeded("qwen3")
    add_to_ollama(folder, TINY, file)
    session.generate(tokens(9), model="ollama:tiny", **EXACT)

    write_gguf(other, tmp_path / "m.gguf", tensors_per_part=9)
    parts = sorted(tmp_path.glob("*.gguf"), reverse=True)
    manifest = add_to_ollama(folder, "ollama.com/library/tiny/latest", parts, "manifests-v2")
    variants = [{"format": "safetensors", "digest": add_blob(folder, b"{}")}]
    variants.append({"format": "gguf", "digest": add_blob(folder, manifest.read_bytes())})
    manifest.write_text(json.dumps({"manifests": variants}))
    reply = session.generate(tokens(9), model="ollama:tiny", **EXACT)
    assert same_bits(reply, cold(tokens(9), other, **EXACT))


def test_a_conversation_reuses_its_state(folder, hybrid, tmp_path):
    path = write_gguf(hybrid, tmp_path / "m.gguf")
    add_to_ollama(folder, TINY, path, system="Be brief. " * 5)
    session = local_session()
    session.chat(user("One?"), model="ollama:tiny", **EXACT)
    warm = session.chat(user("Two?"), model="ollama:tiny", **EXACT)
    system = {"role": "system", "content": "Be brief. " * 5}
    assert same_bits(warm, cold([system, *user("Two?")], f"hf:{path}", **EXACT))
    assert warm.step.prefix_hit_len == 1 + 7 + 50 + 2 + 1 + 5  # up to the question


def test_the_modelfiles_messages_come_first_and_a_new_one_is_another_model(folder, file, dense):
    examples = [*user("2+2?"), {"role": "assistant", "content": "4"}]
    own, session = {"role": "system", "content": "Mine"}, local_session()
    for text in ("You are Mario.", "You are Luigi."):
        add_to_ollama(folder, TINY, file, system=text, messages=examples)
        for given, system in (([], {"role": "system", "content": text}), ([own], own)):
            reply = session.chat([*given, *user("Hi")], model="ollama:tiny", **EXACT)
            assert same_bits(reply, cold([system, *examples, *user("Hi")], dense, **EXACT))


def test_a_stop_that_is_a_marker_ends_the_reply(folder, file):
    add_to_ollama(folder, TINY, file, params={"stop": ["<|im_start|>", "User:"], "top_k": 3})
    options = {"model": "ollama:tiny", "max_tokens": 3, "logit_bias": {257: 100}}
    assert local_session().chat(user("Hi"), **options).finish_reason == "stop"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda manifest: manifest.rename(manifest.with_name("7b")), "ollama pull.* tiny:7b$"),
        (lambda manifest: manifest.write_text("{"), "cannot be read"),
        (lambda manifest: manifest.write_text('{"layers": [3]}'), "not a manifest"),
        (lambda manifest: manifest.write_text('{"layers": null}'), "a cloud model"),
        (lambda m: m.write_text(m.read_text().replace("sha256:", "../")), "is no digest"),
        (lambda m: m.write_text(m.read_text().replace(".system", ".adapter")), "has an adapter"),
        (lambda m: m.write_text(m.read_text().replace(".system", ".messages")), "or MESSAGE of"),
        (lambda manifest: min(manifest.parents[4].glob("blobs/*")).unlink(), "pull it again"),
    ],
)
def test_a_model_that_cannot_run_is_refused_with_the_cause(folder, file, damage, message):
    damage(add_to_ollama(folder, TINY, file, system="Hello"))
    with pytest.raises(InvalidRequest, match=message):
        local_session().chat(user("Hi"), model="ollama:tiny", max_tokens=1)


def test_a_backend_that_the_user_calls_ollama_is_left_as_it_is():
    session = Session("test", registry(ollama=FunctionBackend(lambda request: request.model, "1")))
    assert session.chat(user("Hi"), model="ollama:tiny:1b").text == "tiny:1b"


def test_analyze_is_exact_with_the_model_and_estimates_without_it(folder, file, dense):
    log = [(user("Hello there"), {})]
    absent = analyze(log, "ollama:tiny")
    assert absent.estimated
    assert "ollama pull" in absent.notes[0]
    add_to_ollama(folder, TINY, file)
    assert analyze(log, "ollama:tiny").total_tokens == analyze(log, dense).total_tokens


@pytest.mark.parametrize("prefix", ["hf", "ollama"])
def test_a_model_with_only_a_go_template_chats_once_it_is_given_one(
    folder, dense, tmp_path, prefix
):
    bare = write_gguf(dense, tmp_path / "m.gguf", metadata={"tokenizer.chat_template": None})
    add_to_ollama(folder, TINY, bare, template="{{ .Prompt }}")
    with pytest.raises(InvalidRequest, match=r"ollama:tiny has no chat template.*chat_template="):
        local_session().chat(user("Hi"), model="ollama:tiny")
    session = Session("test", registry(**{prefix: LocalBackend(chat_template=CHATML)}))
    reply = session.chat(user("Hi"), model="ollama:tiny", **EXACT)
    assert same_bits(reply, cold(user("Hi"), dense, **EXACT))


def test_a_given_template_replaces_a_folders_and_is_part_of_its_identity(dense, tmp_path):
    (tmp_path / "t.jinja").write_bytes(b"\xef\xbb\xbf" + TERSE.encode() + b"\r\n")
    (tmp_path / "t.json").write_text(json.dumps({"chat_template": TERSE}))
    given = [None, TERSE, tmp_path / "t.jinja", str(tmp_path / "t.json")]
    replies = []
    for template in given:
        backends = registry(hf=LocalBackend(chat_template=template))
        with Session.open(tmp_path / "s.db", backends=backends) as session:
            replies.append(session.chat(user("Hi"), model=dense, **EXACT))
    assert [reply.step.total_tokens for reply in replies] == [21, 3, 3, 3]
    assert replies[-1].step.served_by == "memo"
    assert same_bits(replies[-1], cold("Hi>", dense, **EXACT))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("absent.jinja", "neither Jinja text nor a readable file"),
        ("", "neither Jinja text nor a readable file"),
        ("{{ if .System }}{{ .System }}{{ end }}", "a Go template"),
        (3, "must be Jinja text or a path"),
    ],
)
def test_a_template_that_is_none_is_refused_at_once(template, message):
    with pytest.raises(InvalidRequest, match=message):
        LocalBackend(chat_template=template)


def test_run_takes_a_template_from_a_file(folder, file, tmp_path):
    add_to_ollama(folder, TINY, file)
    (tmp_path / "t.jinja").write_text(TERSE)
    log = write_log(tmp_path / "log.jsonl", [{"messages": user("Hi"), "max_tokens": 1}])
    flags = [
        "-s",
        tmp_path / "s.db",
        "-o",
        tmp_path / "out",
        "--chat-template",
        tmp_path / "t.jinja",
    ]
    continuum("run", log, "-m", "ollama:tiny", *flags)
    assert json.loads((tmp_path / "out").read_text())["total_tokens"] == 3
