"""The ingress and real replicas in one process, without Ray."""

import asyncio
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ray_persona
from ray_persona.runtime.serve import gate, schemas
from ray_persona.runtime.serve.messages import InferenceRequest
from tests.integration.serve.harness import (
    API_KEY,
    TEXTS,
    approx_rows,
    build_expected_profile,
    build_expected_scores,
    make_body,
    sum_metric,
)
from tests.models.classifiers import save_tiny_classifier
from tests.runtime.serve.service import JSON_HEADERS, InProcessService
from tests.scoring.corpora import SPANISH

SECRET = "my secret diary entry"


@pytest.fixture(scope="module")
def service(tiny_models):
    return InProcessService(tiny_models.values())


def test_concurrent_requests_get_their_own_scores(service, scorer):
    text_lists = [
        TEXTS[100 * index : 100 * index + size] for index, size in enumerate([1, 90, 3, 1, 20, 2, 2, 60, 1])
    ]
    responses = service.post_concurrently("/v1/score", map(make_body, text_lists))
    assert [response.json()["posts"] for response in responses] == [
        approx_rows(scorer.predict(texts).to_pylist()) for texts in text_lists
    ]
    assert service.post("/v1/score", make_body([])).json() == build_expected_scores(scorer, [])


def test_batched_profiles_are_independent(service, scorer):
    timelines = [TEXTS[:80], [""], ["Привет, как твои дела"], TEXTS[200:203]]
    responses = asyncio.run(
        service.profiles.score_batch([InferenceRequest(texts, "u") for texts in timelines])
    )
    assert [response.status for response in responses] == [200, 422, 200, 200]
    for index in (0, 2, 3):
        row = json.loads(responses[index].body)
        assert row.pop("excluded", None) == ([{"index": 0, "reason": "other_script"}] if index == 2 else None)
        assert row == build_expected_profile(scorer, timelines[index], "u")


def test_rejected_post_has_reason(service, scorer):
    posts = [
        {"text": " "},
        {},
        {"text": "RT @a: b"},
        {"text": "Привет, как дела"},
        {"text": "cut \ud83d", "x": 1},
    ]
    rows = service.post("/v1/score", {"posts": posts}).json()["posts"]
    assert [row.get("reason") for row in rows] == ["no_text", "no_text", "repost", "other_script", None]
    assert {row["big5_openness"] for row in rows[:4]} == {None}
    assert rows[4:] == approx_rows(scorer.predict(["cut \ufffd"]).to_pylist())

    row = service.post("/v1/profile", make_body(["one", None, "one", "two"], user_id=2**63)).json()
    assert row.pop("rejected") == [{"index": 1, "reason": "no_text"}, {"index": 2, "reason": "repeat"}]
    assert row == build_expected_profile(scorer, ["one", "two"], str(2**63))


def test_post_ids_are_echoed_as_strings(service):
    post_ids = ["007", 2**70, None, "", "cut \ud83d", {"not": "an id"}]
    posts = [{"text": "the same text", "id": post_id} for post_id in post_ids]
    expected = ["007", str(2**70), None, "", "cut \ufffd", None]
    rows = service.post("/v1/score", {"posts": posts}).json()["posts"]
    assert [row.get("id") for row in rows] == expected
    repeats = service.post("/v1/profile", {"posts": posts}).json()["rejected"]
    assert [repeat.get("id") for repeat in repeats] == expected[1:]


def test_requests_in_one_batch_select_their_own_models(service, scorer, tiny_models):
    selections = [("emotion",), None, ("big5", "big5"), (SECRET,), ("emotion",), ("mbti",)]
    requests = [
        InferenceRequest(TEXTS[index : index + 20], model_names=names)
        for index, names in enumerate(selections)
    ]
    scorers = {name: ray_persona.load(directory, "fp32") for name, directory in tiny_models.items()}
    for pool, build_expected, expected_statuses in (
        (service.posts, build_expected_scores, [200, 200, 200, 422, 200, 422]),
        (service.profiles, build_expected_profile, [200, 200, 200, 422, 200, 200]),
    ):
        responses = asyncio.run(pool.score_batch(requests))
        assert [response.status for response in responses] == expected_statuses
        for request, response in zip(requests, responses, strict=True):
            if response.status == 200:
                selected = scorers[request.model_names[0]] if request.model_names else scorer
                assert json.loads(response.body) == build_expected(selected, request.texts)


def test_external_models_are_served(tmp_path):
    sources = [f"mood={save_tiny_classifier(tmp_path, 'roberta')}", "lexicon"]
    external_service, expected_scorer = InProcessService(sources), ray_persona.load(sources, "fp32")
    texts = [*TEXTS[:30], "@bob I love this https://example.org"]
    response = external_service.post("/v1/score", make_body(texts, models=["lexicon", "mood"]))
    assert response.json() == build_expected_scores(expected_scorer, texts)
    response = external_service.post("/v1/profile", make_body(texts))
    assert response.json() == build_expected_profile(expected_scorer, texts)


def test_other_language_posts_are_excluded(service, scorer):
    texts = [None, SPANISH[0], *TEXTS[:30]]
    rows = service.post("/v1/score", make_body(texts)).json()["posts"]
    assert [row.pop("reason", None) for row in rows] == ["no_text", "other_language", *[None] * 30]
    assert set(rows[1].values()) == {None}
    assert rows[2:] == approx_rows(scorer.predict(TEXTS[:30]).to_pylist())

    row = service.post("/v1/profile", make_body(texts)).json()
    assert row.pop("rejected") == [{"index": 0, "reason": "no_text"}]
    assert row.pop("excluded") == [{"index": 1, "reason": "other_language"}]
    expected = build_expected_profile(scorer, TEXTS[:30])
    assert row == expected | {"n_posts": 31, "n_words": expected["n_words"] + 15}


def test_languages_option_overrides_model_languages(service, tiny_models):
    spanish_service = InProcessService([tiny_models["big5"]], languages="es")
    rows = spanish_service.post("/v1/score", make_body([SPANISH[0], SECRET + " is here"])).json()["posts"]
    assert [row.get("reason") for row in rows] == [None, "other_language"]
    model, original = (
        instance.get("/v1/models").json()["models"][0] for instance in (spanish_service, service)
    )
    assert model == original | {"languages": ["es"]}


@given(st.lists(st.none() | st.text(st.characters(), max_size=30), max_size=5))
def test_any_text_is_accepted(service, texts):
    assert len(service.post("/v1/score", make_body(texts)).json()["posts"]) == len(texts)
    assert service.post("/v1/profile", make_body([*texts, "a post"])).status_code == 200


def test_model_error_fails_one_request_and_logs_no_text(service, monkeypatch):
    replica, logged = service.posts.replica, []
    predict = replica._predict

    def predict_or_fail(config, examples):
        if SECRET in examples.to_pylist():
            raise ValueError(f"cannot read {examples}")
        return predict(config, examples)

    monkeypatch.setattr(replica, "_predict", predict_or_fail)
    monkeypatch.setattr(
        "ray_persona.runtime.serve.replica._log.error", lambda *arguments: logged.append(arguments)
    )
    responses = asyncio.run(
        replica.score_batch(
            [InferenceRequest(["fine"]), InferenceRequest([SECRET]), InferenceRequest(["also fine"])]
        )
    )
    assert [response.status for response in responses] == [200, 500, 200]
    assert "ValueError" in str(logged)
    assert SECRET not in str(logged) + str(responses)


def test_large_request_interleaves_with_small_one(service):
    async def is_small_request_first(pool):
        large = asyncio.ensure_future(pool.score_batch([InferenceRequest(TEXTS)]))
        await asyncio.sleep(0)
        await pool.score_batch([InferenceRequest(TEXTS[:1])])
        is_large_pending = not large.done()
        large.cancel()
        return is_large_pending

    assert asyncio.run(is_small_request_first(service.posts))
    assert asyncio.run(is_small_request_first(service.profiles))


@pytest.mark.parametrize(
    ("content", "status", "expected"),
    [
        pytest.param({"posts": SECRET}, 422, "body.posts", id="no list"),
        pytest.param({"posts": [SECRET]}, 422, "body.posts.0", id="no object"),
        pytest.param({"posts": [{"text": [SECRET]}]}, 422, "body.posts.0.text", id="no string"),
        pytest.param(make_body(["a"], user_id={SECRET: 1}), 422, "body.user_id", id="invalid user id"),
        pytest.param(make_body(["a"], models=[SECRET]), 422, "only big5, mbti, emotion", id="unknown model"),
        pytest.param(make_body(["a"], models=[]), 422, "body.models", id="no model"),
        pytest.param(make_body(["a", SECRET * 5000]), 422, "post 1 has 105,000 characters", id="long post"),
        pytest.param(make_body([SECRET] * (schemas.MAX_POSTS + 1)), 422, "at most 20000", id="many posts"),
        pytest.param(f'{{"posts": [{{"text": "{SECRET}', 422, "JSON", id="truncated"),
        pytest.param(SECRET.encode() + b"\xff", 400, "parsing", id="no UTF-8"),
        pytest.param("[" * 100_000, 400, "parsing", id="deep"),
        pytest.param('{"posts": [' + "{}," * 600_000 + "{}]}", 413, "objects", id="many objects"),
        pytest.param(b" " * (gate.MAX_BODY_BYTES + 1), 413, "16 MiB", id="large"),
    ],
)
def test_invalid_request_is_explained_without_quoting(service, caplog, content, status, expected):
    response = service.post("/v1/profile", content)
    assert response.status_code == status
    assert expected in response.json()["detail"]
    assert SECRET not in response.text + caplog.text


def test_form_body_error_names_content_type(service):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert "Content-Type" in service.post("/v1/score", make_body(["a"]), form).json()["detail"]


def test_endless_body_is_read_up_to_limit(service):
    chunk_sizes = []

    async def generate_endless_body():
        while True:
            chunk_sizes.append(1 << 20)
            yield b" " * chunk_sizes[-1]

    assert service.post("/v1/score", generate_endless_body()).status_code == 413
    assert sum(chunk_sizes) == gate.MAX_BODY_BYTES + (1 << 20)


def test_stalled_body_blocks_only_large_requests_until_timeout(service, monkeypatch):
    monkeypatch.setattr(gate, "MAX_BUFFERED_BYTES", 100_000)
    monkeypatch.setattr(gate, "BODY_TIMEOUT_SECONDS", 0.5)
    large = json.dumps(make_body(["a"])) + " " * 70_000

    async def generate_stalled_body():
        yield b" " * 99_999
        await asyncio.Event().wait()

    def send_body(content):
        return service.send("POST", "/v1/score", content=content, headers=JSON_HEADERS)

    async def send_concurrently():
        return await asyncio.gather(
            send_body(generate_stalled_body()), send_body(large), send_body(large.strip())
        )

    assert [response.status_code for response in asyncio.run(send_concurrently())] == [408, 429, 200]
    assert service.post("/v1/score", large).status_code == 200


def test_api_key_protects_all_paths_except_health_check(tiny_models):
    protected_service = InProcessService(tiny_models.values(), API_KEY)
    paths = ["/v1/models", "/docs", "/openapi.json", "/metrics", "/static-offline-docs/swagger-ui.css"]
    for path in [*paths, "/v1/score", "/v1/profile", "/healthz/", "/nowhere"]:
        for authorization in ("", f"Bearer {API_KEY}x", "Bearer ", "Basic !", API_KEY):
            assert protected_service.get(path, headers={"Authorization": authorization}).status_code == 401
    for path in paths:
        assert protected_service.get(path, headers={"Authorization": f"Bearer {API_KEY}"}).status_code == 200
        assert protected_service.get(path, auth=("anyone", API_KEY)).status_code == 200
    assert protected_service.get("/healthz").status_code == 200
    protected_service.profiles.is_ready = False
    assert protected_service.get("/healthz").status_code == 503


def test_docs_are_self_contained_and_examples_work(service):
    links = re.findall(r'(?:src|href)="([^"]+)"', service.get("/docs").text)
    assert len(links) == 3
    assert all(link.startswith("/") and service.get(link).status_code == 200 for link in links)
    components = service.get("/openapi.json").json()["components"]["schemas"]
    scores = service.post("/v1/score", components["ScoreRequest"]["examples"][0]).json()
    profile = service.post("/v1/profile", components["ProfileRequest"]["examples"][0]).json()
    assert list(scores["posts"][0]) == components["PostScores"]["required"]
    assert list(profile) == components["Profile"]["required"]


def test_metrics_count_requests_posts_and_batches(tiny_models):
    new_service = InProcessService([tiny_models["big5"]])
    new_service.post_concurrently("/v1/score", [make_body(["a", "b"])] * 5)
    new_service.get("/a secret path")
    text = new_service.get("/metrics").text
    assert sum_metric(text, "ray_persona_requests_total", path="/v1/score", status="200") == 5
    assert sum_metric(text, "ray_persona_requests_total", path="other", status="404") == 1
    assert sum_metric(text, "ray_persona_request_seconds_count", path="/v1/score") == 5
    assert sum_metric(text, "ray_persona_posts_total") == 10
    assert sum_metric(text, "ray_persona_batch_requests_sum") == 5
    assert sum_metric(text, "ray_persona_batch_requests_count") < 5


def test_score_endpoint_requires_per_post_model(tiny_models):
    per_user_service = InProcessService([tiny_models["mbti"]])
    asyncio.run(per_user_service.posts.replica.load_models())
    assert "/v1/profile" in per_user_service.post("/v1/score", make_body(["a"])).json()["detail"]
    assert len(per_user_service.post("/v1/profile", make_body(TEXTS[:40])).json()["mbti_type"]) == 4
