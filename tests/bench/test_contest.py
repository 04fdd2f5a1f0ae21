import json

import numpy as np
import pytest
import torch

from kshot.bench import lineups, synthetic
from kshot.bench.ceilings import Ceilings, needed_operations
from kshot.bench.contest import Contest, Entry, agreement, hold
from kshot.bench.hosts import Hosts
from kshot.bench.jobs import Answer, Job, Sample, answers, padded_sample
from kshot.bench.report import Report
from kshot.engine import Engine
from kshot.errors import KshotError

CPU = torch.device("cpu")
CEILINGS = Ceilings({"fp32": 1e11, "int16": 1.5e11}, 1e10)


def scoring_job(model):
    return synthetic.scoring(Job(model, CPU, "auto"), synthetic.Drawn("mnli", 256), 12, 2, 1024)[0]


def test_a_sample_is_whole_batches_of_the_sorted_job():
    lengths = np.random.default_rng(0).integers(5, 60, 320).tolist()
    everything, sample = padded_sample(lengths, 16, 1e9), padded_sample(lengths, 16, 2000)

    def cost(batches):
        return sum(len(batch) * max(lengths[i] for i in batch) for batch in batches)

    assert sorted(i for batch in everything.batches for i in batch) == list(range(320))
    assert len(sample.batches) == 4
    assert all(batch in everything.batches for batch in sample.batches)
    assert (everything.scale, sample.scale * cost(sample.batches)) == pytest.approx((1, cost(everything.batches)))


def test_agreement():
    ours = dict(enumerate(answers([[-1.0, -2.0], [-3.0, -1.0]], ["one two", "three"])))
    assert agreement(ours, {1: Answer(np.array([-3.005, -1.0]), "three")}, 0.01)["agrees"]
    for other in (Answer([-3.1, -1.0], "three"), Answer([np.nan, -1.0], "three"), Answer([-3.0, -1.0], "four")):
        assert not agreement(ours, {1: other._replace(logprobs=np.array(other.logprobs))}, 0.01)["agrees"]


def test_a_peer_with_other_answers_is_not_timed(tiny_model, tmp_path):
    job = scoring_job(tiny_model())
    wrong = Entry("other model", "tuned:Prompting", Sample([range(4)]), job=scoring_job(tiny_model("llama")))
    rows = hold("labels", Contest(job, 12, [*lineups.prompting(job, 1), wrong], 0.01), Hosts(True), 2, CEILINGS)
    assert [len(row.get("runs", [])) for row in rows] == [2, 2, 0]
    assert "items_per_second" not in rows[2]
    report = Report(tmp_path / "out.json", CPU)
    report.add("contests", "labels", rows, {"": ("contender", "")})
    with pytest.raises(KshotError, match="other model and kshot give different answers"):
        report.finish()
    assert json.loads(report.path.read_text())["contests"] == rows


def test_fixed_costs_count_once_and_the_cache_starts_empty(tiny_model):
    job = scoring_job(tiny_model())
    ours, theirs = lineups.prompting(job, 1)[0], Entry("peer", "tuned:Prompting", Sample([range(3)], scale=4))
    rows = hold("labels", Contest(job, 12, [ours, theirs], 0.01), Hosts(True), 1, CEILINGS)
    (run,) = rows[1]["runs"]
    assert rows[1]["items_per_second"] == pytest.approx(12 / (run["fixed_seconds"] + 4 * run["work_seconds"]))
    assert rows[0]["tokens_computed"] >= len({tuple(ids[: i + 1]) for ids in job.ids for i in range(len(ids))})


def test_memory_is_that_of_a_separate_process(tiny_model):
    job = scoring_job(tiny_model())
    contest = Contest(job, 12, lineups.prompting(job, 1)[:1], 0.01)
    with Hosts() as hosts:
        assert hold("labels", contest, hosts, 1, CEILINGS)[0]["resident_bytes"] > 1e7
    assert "resident_bytes" not in hold("labels", contest, Hosts(True), 1, CEILINGS)[0]


def test_the_arithmetic_limit(tiny_model):
    stack = Engine.load(tiny_model(), "cpu").model.stack
    width, vocabulary = 48, len(stack.parameters["tokens.weight"])
    assert needed_operations(stack, 10, 10) == 2 * 10 * (2 * 12 * width**2 + vocabulary * width)
    assert needed_operations(stack, 10, 0) == 2 * 10 * (12 + 2) * width**2
    assert CEILINGS.limit("int16") == 2e11
