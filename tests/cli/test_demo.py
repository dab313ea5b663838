import json
import shlex


def test_demo_recovers_true_gaps_and_is_reproducible(evenhand, working_directory):
    (working_directory / "evenhand-demo.csv").write_text("mine")
    status, out, err = evenhand("demo --json --jobs 1")
    document = json.loads(out)
    rows = {row["metric"]: row for row in document["rows"] if row["feature"] is None}
    truth = {entry["metric"]: entry["value"] for entry in document["details"]["truth"]}
    assert status == 0
    for metric in ("raw_gap", "prob_parity", "adjusted_gap"):
        assert rows[metric]["high"] < 0
        assert abs(rows[metric]["estimate"] - truth[metric]) < 3 * rows[metric]["se"]
    assert "The gaps beside the truth" in (working_directory / "evenhand-demo.html").read_text(
        "utf-8"
    )
    assert (working_directory / "evenhand-demo.csv").read_text() == "mine"

    command = shlex.split(err.splitlines()[-1])
    assert json.loads(evenhand(*command[1:], "--json").out)["rows"] == document["rows"]


def test_demo_rejects_too_few_rows(evenhand):
    assert evenhand("demo --rows 5") == (
        2,
        "",
        "evenhand: error: rows is 5. Give a number from 200 to 1,000,000.\n",
    )
