import json
from pathlib import Path

import pytest

import pfm_flows
from pfm_core.errors import Mistake
from samples import change, pfm, ran


@pytest.mark.slow
def test_variants_share_their_data_and_are_ranked_on_the_same_text(weekly):
    change(weekly, evaluate={}, promote=[])
    answer = pfm_flows.sweep(weekly, ["pretrain.tokens=3k,12k,48k"], predict=["pretrain.tokens=96k"])
    rows, [law] = answer["variants"], answer["scaling_laws"]
    assert [row["variant"] for row in rows] == [f"pretrain.tokens={count}k" for count in (48, 12, 3)]
    assert all(0 < row["behind_best_margin"] < row["behind_best"] for row in rows[1:])
    known = pfm_flows.status(weekly)["stages"]["pretrain"]
    assert (rows[0]["paths"], rows[0]["bits_per_byte"]) == (
        [known["path"]],
        pytest.approx(known["stats"]["bits_per_byte"]),
    )
    assert law["prediction"]["flops"] == pytest.approx(2 * rows[0]["flops"], rel=0.01)
    assert law["prediction"]["bits_per_byte"] < rows[0]["bits_per_byte"]
    assert len(list(weekly.parent.glob("workspace/shard/*"))) == 1
    assert Path(answer["plot"]).read_bytes().startswith(b"\x89PNG")
    assert len(pfm_flows.releases(weekly)["releases"]) == 1


@pytest.mark.slow
@pytest.mark.lengthy
def test_filters_and_seeds_from_the_command_line(weekly):
    axes = ["--vary", "filter={preset: none},{block: [site1.example, site2.example]}", "--vary", "seed=0,1"]
    done = pfm("sweep", weekly, *axes, "--set", "pretrain.tokens=5k", "--json")
    rows = json.loads(done.stdout)["variants"]
    assert [(row["seeds"], len(set(row["paths"]))) for row in rows] == [(2, 2), (2, 2)]
    assert "prose.perplexity" in done.stderr
    assert done.stderr.count(" ± ") == 3
    assert ran(pfm_flows.run(weekly)) == []


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ([], "2 to 1,000"),
        (["seed"], "a key and its values"),
        (["seed=1,1"], "twice"),
        (["pretrain.token=1,2"], "'tokens'"),
    ],
)
def test_a_wrong_sweep_is_refused(weekly, axes, message):
    with pytest.raises(Mistake, match=message):
        pfm_flows.sweep(weekly, axes)
