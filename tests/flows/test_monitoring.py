"""What runs show: in the Prefect UI, in reports and to TensorBoard; and what they must not show."""

import json
import re
import uuid
from pathlib import Path

import httpx
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pfm_flows
from pfm_core.errors import Failure
from pfm_core.redaction import redacted
from pfm_flows.engines import server
from pfm_flows.monitoring import tables
from pfm_flows.monitoring.notifications import notify
from pfm_flows.recipe import Recipe
from samples import SCRIPT, change, pfm, read_jsonl, stored_text
from services import web_server


def test_tensorboard_reads_the_losses(first_week):
    folder = first_week[1]["stages"]["pretrain"]["path"]
    events = EventAccumulator(f"{folder}/tensorboard").Reload().Scalars("loss")
    assert [(each.step, each.value) for each in events] == [
        (line["step"], pytest.approx(line["loss"])) for line in read_jsonl(f"{folder}/metrics.jsonl")
    ]


def test_prefect_gets_the_results(first_week, ui):
    artifacts = ui.artifacts(run := ui.runs("weekly")[0])
    assert artifacts["weekly-pretrain-loss"]["data"].startswith("data:image/png;base64,iVBOR")
    assert "| web | dedup | 403 | 401 | 1 exact duplicate, 1 near duplicate |" in artifacts["weekly-funnel"]["data"]
    assert "| pretrain | ran | has not run yet |" in artifacts["weekly-stages"]["data"]
    assert "promoted as version 1" in ui.log(run)


def test_a_receiver_can_be_a_variable_or_a_block(ui, monkeypatch):
    with server.connection(), web_server() as (url, posted):
        from prefect.blocks.notifications import CustomWebhookNotificationBlock

        CustomWebhookNotificationBlock(name="team", url=url, json_data={"said": "{{body}}"}).save("team")
        monkeypatch.setenv("HOOK", url)
        warnings = []
        for receiver in ("$HOOK", "custom-webhook/team", "$UNSET", "webhook/nobody"):
            recipe = Recipe.model_validate({"sources": {"web": "."}, "notify": receiver})
            notify(recipe, "stalled", "<!channel> rank 1", uuid.uuid4(), warnings.append)
    assert (posted[0]["message"], posted[1:]) == ("<!channel> rank 1", [{"said": "&lt;!channel&gt; rank 1"}])
    assert ["UNSET is not set" in warnings[0], "no such block" in warnings[1]] == [True, True]


def test_only_the_password_opens_the_ui(ui):
    with httpx.Client(base_url=f"{ui.url}/api", trust_env=False) as client:
        assert (
            client.post("/flows/", content=b'{"name": "x"}', headers={"Origin": "http://a.example"}).status_code == 401
        )
        assert client.get("/admin/settings").status_code == 401


def test_users_text_stays_text_in_markdown():
    from markdown_it import MarkdownIt

    text = "a|b <img src=x> [c](http://d) **e** `f` _g_ &amp; \\"
    page = MarkdownIt("commonmark").enable("table").render(tables.markdown([{"A": text}]))
    assert re.findall("<td>(.*)</td>", page) == [MarkdownIt().utils.escapeHtml(text)]
    assert "<img" not in MarkdownIt().render(tables.fenced("```\n<img src=x>\n````"))


def test_secrets_are_told_from_other_text(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "abc/def+ghi")
    text = "abc/def+ghi at https://me:p@ss@host/a.jsonl?X-Sig=1&b=2 or s3://bucket/a?.txt, hf://datasets/a/b@main?"
    assert redacted(text) == "*** at https://host/a.jsonl or s3://bucket/a?.txt, hf://datasets/a/b@main?"


@pytest.mark.slow
def test_no_secret_is_stored_or_shown(weekly, ui, tokenizer):
    files = {f"/{name}.jsonl?signature=hush-hush": (weekly.parent / "dev.jsonl").read_bytes() for name in "ab"}
    files["/c.jsonl?signature=hush-hush"] = b'{"body": "no text"}\n'
    with web_server(files) as (url, posted):
        signed = url.replace("//", "//me:hush-hush@") + "/{}.jsonl?signature=hush-hush"
        change(weekly, notify=f"{url}/hush-hush", dedup={"decontaminate": [signed.format("b")]}, promote=[])
        overrides = {"sources.more": signed.format("a"), "evaluate.prose.data": signed.format("b")}
        shown = [json.dumps(each(weekly, overrides=overrides)) for each in (pfm_flows.plan, pfm_flows.run)]
        with pytest.raises(Failure, match=r"no field 'text'") as failure:
            pfm_flows.run(weekly, overrides={"sources.more": signed.format("c")})
        shown += [str(failure.value), pfm("plan", weekly, "--set", f"sources.more={signed.format('d')}").stderr]
        refused = pfm("schedule", weekly, "--set", f"sources.more={signed.format('a')}")
    assert (refused.returncode, [each["event"] for each in posted]) == (2, ["failed"])
    for run in ui.runs("weekly")[-2:]:
        shown += [json.dumps([run, ui.tasks(run), ui.artifacts(run)]), ui.log(run)]
    shown += [stored_text(str(weekly.parent / "workspace"), tokenizer), json.dumps(posted), refused.stderr]
    assert not [text[max(0, at - 200) : at + 20] for text in shown if (at := text.find("hush-hush")) >= 0]


@pytest.mark.slow
def test_the_report_needs_no_other_file_and_shows_documents_as_text(first_week, page):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(url := Path(first_week[1]["report"]).as_uri())
    page.get_by_text("web: repetitive").click()
    assert page.locator("cite").first.inner_text() == SCRIPT
    assert page.locator("details pre").first.inner_text().startswith(SCRIPT)
    assert page.title().startswith("weekly")
    assert page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)") == [750]
    assert [each for each in requests if not each.startswith("data:")] == [url]


@pytest.mark.slow
def test_the_ui_shows_stages_tables_and_curves(first_week, ui, page):
    from playwright.sync_api import expect

    run = ui.runs("weekly")[0]
    ui.open(page, f"/runs/flow-run/{run['id']}?tab=Task+Runs")
    for name in first_week[1]["stages"]:
        expect(page.get_by_text(name, exact=True).first).to_be_visible(timeout=30_000)
    artifacts = ui.artifacts(run)
    page.goto(f"{ui.url}/artifacts/artifact/{artifacts['weekly-scores']['id']}")
    expect(page.get_by_role("cell", name="prose.bits_per_byte < 3: met")).to_be_visible(timeout=30_000)
    page.goto(f"{ui.url}/artifacts/artifact/{artifacts['weekly-pretrain-loss']['id']}")
    expect(page.get_by_alt_text("artifact-image")).to_have_js_property("naturalWidth", 750, timeout=30_000)


@pytest.mark.slow
def test_another_page_cannot_act_on_the_ui_that_the_user_is_logged_in_to(ui, page):
    ui.open(page, "/runs")
    with web_server({"/": b"<!doctype html>"}) as (elsewhere, _):
        page.goto(elsewhere)
        with page.expect_response(f"{ui.url}/api/flows/") as answer:
            options = '{method: "POST", mode: "no-cors", credentials: "include", body: new Blob([\'{"name": "x"}\'])}'
            page.evaluate(f'fetch("{ui.url}/api/flows/", {options}).catch(() => null)')
    assert answer.value.status == 401
    assert ui.call("flows/count", {"flows": {"name": {"any_": ["x"]}}}) == 0
