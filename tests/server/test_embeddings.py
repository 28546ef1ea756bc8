"""/v1/embeddings from a sentence-transformers model."""

import base64

import httpx2
import numpy as np
import openai
import pytest

from continuum import BackendError
from continuum.server import Settings, create_app
from tests.support.models import write_model
from tests.support.serving import serve_command, serving

TEXTS = ["Rain in Oslo", "Sun", "Rain in Oslo"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The same weights, pooled in two ways."""
    from sentence_transformers import SentenceTransformer

    root = tmp_path_factory.mktemp("embedders")
    (root / "bert").mkdir()
    model = SentenceTransformer(str(write_model(root / "bert", "bert")), local_files_only=True)
    model.tokenizer.pad_token = "<|im_end|>"
    model.save(str(root / "mean"), create_model_card=False)
    model[1] = type(model[1])(72, "cls")
    model.save(str(root / "cls"), create_model_card=False)
    return {name: str(root / name) for name in ("mean", "cls")}


def test_vectors_are_the_models_and_each_input_is_stored_once(session, folders):
    from sentence_transformers import SentenceTransformer

    with serving(session, embedding_models=folders) as url:
        client = openai.OpenAI(base_url=url, api_key="k", max_retries=0)

        def embed(texts, model="mean", **options):
            raw = client.embeddings.with_raw_response.create(model=model, input=texts, **options)
            whole, saved = raw.parse(), int(raw.headers["x-continuum-tokens-saved"])
            assert [item.index for item in whole.data] == [*range(len(whole.data))]
            return [item.embedding for item in whole.data], whole.usage.prompt_tokens, saved

        first, total, saved = embed(TEXTS)
        assert (total, saved) == (27, 0)
        assert embed(TEXTS, encoding_format="float") == (first, 27, 15)
        [encoded], _, _ = embed("Sun", encoding_format="base64")
        assert np.frombuffer(base64.b64decode(encoded), "<f4").tolist() == first[1]
        more, _, saved = embed([*map(str, range(40)), "Sun"])
        assert (more[-1], saved) == (first[1], 3)
        [short], _, saved = embed("Sun", dimensions=8)
        assert saved == 3 and short == pytest.approx(first[1][:8] / np.linalg.norm(first[1][:8]))
        other, _, saved = embed(TEXTS, "cls")
        assert saved == 0 and [model.id for model in client.models.list()] == ["mean", "cls"]
    for name, vectors in {"mean": first, "cls": other}.items():
        expected = SentenceTransformer(folders[name]).encode(TEXTS, normalize_embeddings=True)
        assert np.array(vectors) == pytest.approx(expected, abs=1e-5)


def test_bad_input_is_refused_and_other_names_go_upstream(session, provider, folders):
    settings = {"embedding_models": folders, "models": {"gpt": "openai:m"}}
    good = {"model": "mean", "input": "Sun"}
    with serving(session, **settings, upstream=provider.url) as url, httpx2.Client() as client:
        for field, values in {
            "input": ([], "", [1, 2], [[1]], ["a", None], ["a"] * 2049, None),
            "dimensions": (0, 73, "8"),
            "encoding_format": ("int8",),
            "model": ("gpt",),
        }.items():
            for value in values:
                answer = client.post(f"{url}/embeddings", json=good | {field: value})
                assert (answer.status_code, answer.json()["error"]["param"]) == (400, field)
        assert "only at /v1/embeddings" in client.post(f"{url}/responses", json=good).text
        only = {"cache-control": "only-if-cached"}
        assert client.post(f"{url}/embeddings", json=good, headers=only).status_code == 504
        assert provider.seen == []
        client.post(f"{url}/embeddings", json=good | {"model": "theirs"})
        assert [seen.path for seen in provider.seen] == ["/v1/embeddings"]


def test_a_folder_with_no_model_fails_at_the_start(session, tmp_path):
    with pytest.raises(BackendError, match="cannot load"):
        create_app(session, Settings(embedding_models={"e": str(tmp_path)}))


@pytest.mark.soak
def test_the_command_serves_an_embedding_model_and_its_store_outlives_it(folders, tmp_path):
    arguments = ("--embedding-model", f"small={folders['mean']}", "--store", tmp_path / "a.db")
    answers = []
    for _ in range(2):
        with serve_command(*arguments, log=tmp_path / "log") as url:
            answers.append(
                httpx2.post(f"{url}/embeddings", json={"model": "small", "input": TEXTS})
            )
    assert [answer.headers["x-continuum-tier"] for answer in answers] == ["backend", "memo"]
    assert answers[0].json() == answers[1].json()
