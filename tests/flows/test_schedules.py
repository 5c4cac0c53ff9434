"""`pfm schedule`, and what the Prefect UI can do to runs."""

import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

import pfm_flows
from pfm_core.training import history
from pfm_flows.leases import give_up, recipe_lease
from pfm_flows.workspace import Workspace
from samples import change, logged_steps, pfm, wait_for
from services import running, web_server

LONG = {"pretrain.tokens": "3M", "pretrain.checkpoint_every": "50"}


@contextmanager
def serving(recipe, *arguments):
    log = recipe.with_name("schedule.log")
    log.write_text("")
    with running([sys.executable, "-m", "pfm_flows", "schedule", recipe, *arguments], log) as process:
        wait_for(lambda: "Serving them" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield process


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--cron", "often"], "five fields"),
        (["--timezone", "Paris"], "no zone"),
        (["--interval", "1 week"], "a time such"),
    ],
)
def test_a_wrong_timetable_is_refused(weekly, arguments, message):
    done = pfm("schedule", weekly, *arguments)
    assert (done.returncode, message in done.stderr) == (2, True)


@pytest.mark.slow
def test_one_tick_waits_for_a_run_under_way_and_an_abandoned_run_is_retried(weekly, ui):
    change(weekly, name="ticking", promote=None, on_new_data="retrain")
    with serving(weekly, "--interval", "5s", "--timezone", "Asia/Tokyo") as process:
        assert ui.deployment("ticking/pipeline")["schedules"][0]["schedule"]["timezone"] == "Asia/Tokyo"
        with recipe_lease(Workspace(str(weekly.parent / "workspace")), "ticking", lambda: None):
            wait_for(lambda: "Skipped" in [run["state_name"] for run in ui.runs("ticking")], pause=1)
            [waiting, *_] = [run for run in ui.runs("ticking") if run["state_type"] == "RUNNING"]
        assert ui.ending(waiting)["name"] == "Cached"
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
    assert ui.deployment("ticking/pipeline")["paused"]

    lost = ui.start("ticking/tokenizer")  # as if its machine had died
    ui.call(f"flow_runs/{lost['id']}/set_state", {"state": {"type": "RUNNING"}, "force": True})
    with serving(weekly):
        assert ui.ending(lost)["type"] == "CRASHED"
        [retry] = ui.call(
            "flow_runs/filter",
            {"flow_runs": {"tags": {"all_": ["retry 1"]}, "deployment_id": {"any_": [lost["deployment_id"]]}}},
        )
        assert (retry["parameters"], ui.deployment("ticking/pipeline")["schedules"]) == (lost["parameters"], [])


@pytest.mark.slow
@pytest.mark.lengthy
def test_a_stage_is_rerun_from_its_form_and_resumes_after_a_crash(weekly, ui, page):
    from playwright.sync_api import expect

    with web_server() as (url, posted):
        change(weekly, name="served", on_new_data="retrain", notify=url)
        with serving(weekly) as process:
            ui.open(page, f"/deployments/deployment/{ui.deployment('served/pretrain')['id']}/run")
            for key, value in LONG.items():
                page.get_by_label(re.compile(f"^{key.partition('.')[2]}")).fill(value)
            page.get_by_role("button", name=re.compile("submit|run$", re.I)).last.click()
            wait_for(lambda: logged_steps(weekly) > 94 + 200)
            [first] = ui.runs("served")
            wait_for(lambda: "checkpoint" in str(ui.artifacts(first)), pause=1)  # the page does not refresh its cards
            page.goto(f"{ui.url}/runs/flow-run/{first['id']}?tab=Artifacts")
            shown = page.get_by_text(re.compile(r"left\s*loss \d.*\s*.* tokens/s\s*checkpoint 0:00:0\d old"))
            expect(shown).to_be_visible(timeout=30_000)

            [driver] = [each for each in psutil.Process(process.pid).children() if "prefect.engine" in each.cmdline()]
            driver.kill()
            assert ui.ending(first)["type"] == "CRASHED"
            reached = logged_steps(weekly)
            wait_for(lambda: logged_steps(weekly) > reached + 100)
            [_, second] = ui.runs("served")
            ui.cancel(second)
            assert ui.ending(second)["type"] == "CANCELLED"
            wait_for(lambda: not psutil.Process(process.pid).children(), 60)

    assert (second["tags"], [each["event"] for each in posted]) == (["retry 1"], ["failed"])
    folder = pfm_flows.status(weekly, overrides=LONG)["stages"]["pretrain"]["path"]
    assert max(history.checkpoints(folder)) == logged_steps(weekly) - 94, "it saved when it was cancelled"
    assert ui.call("flow_runs/count", {"flows": {"name": {"any_": ["served"]}}}) == 2


@pytest.mark.slow
def test_a_run_from_the_command_line_can_be_cancelled_in_the_ui(weekly, ui):
    changes = [f"--set={key}={value}" for key, value in LONG.items()]
    in_background = ["sh", "-c", '"$@" & wait $!', "sh"]  # where SIGINT is ignored
    with subprocess.Popen([*in_background, sys.executable, "-m", "pfm_flows", "run", weekly, *changes]) as process:
        wait_for(lambda: logged_steps(weekly) > 94 + 20)
        run = ui.runs("weekly")[-1]
        ui.call(f"flow_runs/{run['id']}/set_state", {"state": {"type": "CANCELLED"}, "force": True})
        assert process.wait(60) == 130
    assert ui.ending(run)["type"] == "CANCELLED"
    with recipe_lease(Workspace(str(weekly.parent / "workspace")), "weekly", give_up):
        assert "resumes from" in pfm_flows.plan(weekly, overrides=LONG)["stages"]["pretrain"]["reason"]
