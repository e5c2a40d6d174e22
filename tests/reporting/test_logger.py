import csv
import math
import multiprocessing

import numpy as np
import pytest
import torch
from scipy import stats
from stable_baselines3.common.monitor import load_results
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from paceline.common import monitor as sb3_style
from paceline.reporting import ConsoleOutput, CsvOutput, JsonLinesOutput, Logger, Monitor, TensorBoardOutput
from paceline.reporting.confidence import confidence_interval
from paceline.reporting.tables import read_rows
from tests.probes import Counter


def test_a_late_key_gets_a_column_and_text_stays_text(tmp_path):
    logger = Logger([CsvOutput(tmp_path / "progress.csv")])
    for row in [{"a": 1}, {"a": -2, "note": '=SUM(A1), "x"\n'}, {"b": 0.5}]:
        for key, value in row.items():
            logger.record(key, value)
        logger.dump()
    with (tmp_path / "progress.csv").open(newline="") as file:
        rows = list(csv.reader(file))
    assert rows == [["a", "note", "b"], ["1", "nan", "nan"], ["-2", '\'=SUM(A1), "x"\n', "nan"], ["nan", "nan", "0.5"]]


@pytest.mark.parametrize("damage", [b"", b"3,0.", b"3,0.\0\0\0\0", b"\0\0\0\0"])
def test_row_24_logs_go_on_after_a_kill_with_one_header_and_every_whole_row(tmp_path, damage):
    for rows in ([{"a": 1}, {"a": 2, "b": 0.5}], [{"b": 4, "c": math.nan}]):
        outputs = [CsvOutput(tmp_path / "log.csv"), JsonLinesOutput(tmp_path / "log.jsonl")]
        for output in outputs:
            for row in rows:
                output.write(row, 0)
            output.close()
        if len(rows) == 2:
            for path in tmp_path.iterdir():
                path.write_bytes(path.read_bytes() + damage)
    assert (tmp_path / "log.csv").read_text() == "a,b,c\n1,nan,nan\n2,0.5,nan\nnan,4,nan\n"
    assert (tmp_path / "log.jsonl").read_text() == '{"a": 1}\n{"a": 2, "b": 0.5}\n{"b": 4, "c": null}\n'


def test_arrays_and_tensors_stay_in_their_cells(tmp_path):
    output = CsvOutput(tmp_path / "progress.csv")
    for row in [{"#many": np.arange(99.0)}, {"one": torch.tensor(-0.5)}, {"one": np.float32(0.1)}]:
        output.write(row, 0)
    output.close()
    rows = read_rows(tmp_path / "progress.csv")
    assert (rows[0]["#many"].endswith("98.]"), [row["one"] for row in rows]) == (True, ["nan", "-0.5", "0.1"])


def test_rows_follow_a_file_that_an_editor_has_replaced(tmp_path):
    output = CsvOutput(path := tmp_path / "progress.csv")
    output.write({"a": 1, "b": 2}, 0)
    (tmp_path / "saved").write_bytes(b"\xef\xbb\xbfb,a\r\n2,1\r\n")
    (tmp_path / "saved").replace(path)
    output.write({"a": 3, "b": 4}, 0)
    output.close()
    assert path.read_text("utf-8-sig") == "b,a\n2,1\n4,3\n"


def test_tensorboard_passes_over_what_it_cannot_show(tmp_path):
    output = TensorBoardOutput(tmp_path)
    shown = {"number": np.float32(2), "flag": True, "tensor": torch.ones(1, requires_grad=True), "many": [1, 2]}
    output.write(shown | {"names": ["a", "b"], "ragged": [[1], []], "empty": [], "dict": {}, "none": None}, 0)
    output.close()
    tags = EventAccumulator(str(tmp_path)).Reload().Tags()
    assert [*tags["scalars"], *tags["histograms"]] == list(shown)


def test_the_console_has_one_line_for_each_group(capsys):
    ConsoleOutput().write({"eval/a": 1, "eval/large/a": np.float32(1 / 3), "eval/z": 3}, 1000)
    assert capsys.readouterr().out.splitlines() == ["step 1,000", "  eval:    a 1, z 3", "  eval/large: a 0.3333"]


def test_row_24_sb3_style_monitors_that_are_given_one_file_lose_no_episode(tmp_path):
    envs = [sb3_style.Monitor(Counter((1,)), tmp_path, info_keywords=keys) for keys in ((), ("time",), ())]
    for env in 4 * envs:
        env.reset()
        env.step(0)
    for env in envs:
        env.close()
    assert len(load_results(str(tmp_path))) == 12


def play(path, keywords):
    env = Monitor(Counter((2,)), path, keywords)
    for _ in range(100):
        env.reset()
        env.step(0)
        info = env.step(0)[4]
    env.close()
    return env, info


def test_row_24_four_writers_share_a_monitor_file_that_sb3_reads(tmp_path):
    path, context = tmp_path / "monitor.csv", multiprocessing.get_context("fork")
    writers = [context.Process(target=play, args=(path, keywords)) for keywords in ((), (), ("time",), ("label",))]
    [writer.start() for writer in writers]
    [writer.join() for writer in writers]
    rows = read_rows(path)
    assert (len(rows), {row["r"] for row in rows}, path.read_text().count("r,l,t")) == (400, {"3.0"}, 1)
    assert [sum(row[key] != "nan" for row in rows) for key in ("time", "label")] == [100, 100]
    assert len(load_results(str(tmp_path))) == 400


def test_a_monitor_needs_no_file():
    env, info = play(None, ("time",))
    assert len(env.episodes) == 100
    assert [info["episode"][key] for key in ("r", "l", "time")] == [3, 2, 2]


@pytest.mark.parametrize("count", [2, 3, 4, 9, 100])
def test_the_confidence_interval_is_students(count):
    values = np.random.default_rng(count).normal(size=count)
    assert confidence_interval(values.tolist()) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())
