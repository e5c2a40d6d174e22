import base64
import json
import math
import subprocess
import sys
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pytest
import typer
from PIL import Image
from typer.testing import CliRunner

from paceline.cli.report import report
from paceline.errors import FileError, MissingExtraError, SettingError
from paceline.reporting.report import estimates, recordings, write_report
from paceline.reporting.report.groups import group_runs
from paceline.reporting.report.runs import find_runs, read_run
from paceline.reporting.report.sections import plan_sections

EVALUATIONS = "step,seconds,variant,episodes,mean_return,std_return,ci_low,ci_high,mean_length,success_rate,capped\n"
RESULTS = "model,env,env_args,variant,deterministic,seed,return,length,success,capped\n"
GIF = b"GIF89a" + bytes(93) + b";"
MP4 = b"\0\0\0\x18ftypisom" + bytes(84) + b"moov"


def make_run(folder, returns=(), files=None, **params):
    """Every episode is 10 steps long."""
    (folder / "recordings").mkdir(parents=True)
    (folder / "params.json").write_text(json.dumps({"algorithm": "ppo", "env": "Toy-v0", "seed": folder.name} | params))
    (folder / "monitor.csv").write_text("#{}\nr,l,t\n" + "".join(f"{each},10,1\n" for each in returns))
    for name, content in (files or {}).items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def evaluations(*rows):
    lines = (f"{step},1,{variant},10,{mean},1,{mean - 1},{mean + 2},10,nan,0\n" for step, variant, mean in rows)
    return {"evaluations.csv": EVALUATIONS + "".join(lines)}


def read(*paths):
    return [read_run(*each) for each in find_runs(list(paths))]


def sections(*paths):
    return plan_sections(group_runs(read(*paths)))


def charts(section):
    return {chart.title: chart for topic in section.topics for chart in topic.charts}


def numbers(line):
    return [part.tolist() for part in line.curve]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = "\n".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)


class TestCurves:
    def test_few_seeds_of_unequal_length_show_their_range(self, tmp_path):
        make_run(tmp_path / "a", [1, 2, 3])
        make_run(tmp_path / "b", [3, 8])
        [section] = sections(tmp_path)
        [line] = charts(section)["Training return"].lines
        assert numbers(line) == [[10, 20, 30], [2, 5, 3], [1, 2, 3], [3, 8, 3], [2, 2, 1]]
        assert "lowest seed to the highest" in section.topics[0].caption
        assert "dotted" in section.topics[0].caption

    def test_five_seeds_show_a_confidence_interval(self, tmp_path):
        for seed in range(1, 6):
            make_run(tmp_path / str(seed), [seed])
        [section] = sections(tmp_path)
        [line] = charts(section)["Training return"].lines
        # t(4) = 2.7764, and the standard error of 1 to 5 is √(2.5 / 5).
        assert np.ravel(line.curve) == pytest.approx([10, 3, 3 - 1.9632, 3 + 1.9632, 5], abs=1e-4)
        assert "95% confidence" in section.topics[0].caption

    def test_the_moving_mean_skips_a_missing_return_but_counts_its_steps(self):
        series = estimates.episode_means(np.array([1, 2, 3, 4]), np.array([2, math.nan, 4, 10]), window=2)
        assert (series.steps.tolist(), series.mean.tolist()) == ([1, 6, 10], [2, 3, 7])

    @pytest.mark.parametrize(("episodes", "window"), [(0, 1), (39, 1), (400, 20), (10_000, 100), (1e6, 5000)])
    def test_the_window_suits_the_run(self, episodes, window):
        assert estimates.smoothing_window(episodes) == window

    def test_seeds_are_interpolated_but_not_extended(self, tmp_path):
        header = "time/total_timesteps,train/loss\n"
        make_run(tmp_path / "a", files={"progress.csv": header + "0,0\n5,nan\n20,99\n20,4\n"})
        make_run(tmp_path / "b", files={"progress.csv": header + "10,6\n15,\n30,10\n"})
        [line] = charts(sections(tmp_path)[0])["train/loss"].lines
        assert numbers(line) == [[0, 10, 20, 30], [0, 4, 6, 10], [0, 2, 4, 10], [0, 6, 8, 10], [1, 2, 2, 1]]

    def test_thinning_a_long_log_keeps_its_ends_and_a_spike(self):
        values = np.zeros(2982)
        values[1234] = 50
        series = estimates.thinned(estimates.logged(np.arange(2982.0), values))
        assert (len(series.steps), series.steps[0], series.steps[-1], series.mean.max()) == (300, 0, 2981, 5)

    def test_each_variant_has_its_own_series_interval_and_bar(self, tmp_path):
        make_run(tmp_path / "a", files=evaluations((10, "default", 5), (10, "noisy", 1), (20, "default", 7)))
        found = charts(sections(tmp_path)[0])
        default, noisy = found["Evaluation return: PPO"].lines
        assert numbers(default) == [[10, 20], [5, 7], [4, 6], [7, 9], [1, 1]]
        assert (noisy.label, numbers(noisy)) == ("noisy", [[10], [1], [0], [3], [1]])
        bars = {bar.label: bar.estimate for bar in found["Latest evaluation"].bars}
        assert bars == {"default": (7, 6, 9), "noisy": (1, 0, 3)}

    def test_a_family_of_variants_has_a_chart_in_the_same_colours_and_a_late_member_joins_it(self, tmp_path):
        early = ["default", "depth-1", "a/b", "big", "big/depth-1"]
        rows = [(10, name, 1) for name in early] + [(20, name, 2) for name in [*early, "depth-2", "big/depth-2"]]
        make_run(tmp_path / "a", files=evaluations(*rows))
        found = charts(sections(tmp_path)[0])
        plain, big = ({line.label: line for line in found[f"Evaluation return: {x}"].lines} for x in ("PPO", "big"))
        assert (list(plain), list(big)) == (["default", "depth-1", "a/b", "depth-2"], ["default", "depth-1", "depth-2"])
        assert [line.curve.steps.tolist() for line in big.values()] == [[10, 20], [10, 20], [20]]
        bars = {bar.label: bar.colour for bar in found["Latest evaluation"].bars}
        assert list(bars) == [*plain, "big", "big/depth-1", "big/depth-2"]
        assert bars["big/depth-2"] == big["depth-2"].colour == plain["depth-2"].colour != plain["depth-1"].colour

    def test_few_seeds_take_in_each_others_intervals(self, tmp_path):
        make_run(tmp_path / "a", files=evaluations((10, "default", 5)))
        make_run(tmp_path / "b", files=evaluations((10, "default", 9)))
        found = charts(sections(tmp_path)[0])
        assert numbers(found["Evaluation return"].lines[0]) == [[10], [7], [4], [11], [2]]
        assert found["Latest evaluation"].bars[0].estimate == (7, 4, 11)


class TestConditions:
    def test_a_folder_of_results_alone(self, tmp_path):
        (tmp_path / "results.csv").write_text(
            RESULTS
            + 'm.zip,A,"{""g"": 1, ""h"": 2}",default,True,0,1,10,True,False\n'
            + 'm.zip,A,"{""h"": 2, ""g"": 1}",default,True,0,2,20,False,True\n'
            + 'm.zip,A,"{""g"": 1, ""h"": 2}",default,True,1,6,30,True,False\n'
            + "m.zip,A,{},default,False,0,4,10,nan,False\n"
            + "m.zip,B,{},default,True,0,9,10,nan,False\n"
        )
        first, second = sections(tmp_path)
        [chart] = charts(first).values()
        three, one = chart.bars
        assert (three.label, one.label) == ("g=1, h=2 · deterministic", "stochastic")
        # t(2) = 4.3027, and the standard error of 1, 2 and 6 is √(7 / 3).
        assert three.estimate == pytest.approx((3, 3 - 6.5724, 3 + 6.5724), abs=1e-4)
        assert (three.episodes, three.length, three.success, three.capped) == (3, 20, 2 / 3, 1)
        assert one.estimate == (4, 4, 4)
        assert second.env == "B"
        assert "g=1, h=2" in Page(write_report(tmp_path, tmp_path / "out.html")).text

    def test_seeds_weigh_the_same_and_models_stay_apart(self, tmp_path):
        for name, returns in (("a", [2, 2, 2]), ("b", [6])):
            rows = [f"model {name * 6},Toy-v0,{{}},default,True,0,{each},1,,0\n" for each in returns]
            rows.append(f"best_model {name * 6},Toy-v0,{{}},default,True,0,9,1,,0\n")
            make_run(tmp_path / name, files={"results.csv": RESULTS + "".join(rows)})
        [chart] = charts(sections(tmp_path)[0]).values()
        found = [(bar.label, bar.estimate, bar.seeds) for bar in chart.bars]
        assert found == [("model", (4, 2, 6), 2), ("best_model", (9, 9, 9), 2)]

    def test_a_model_before_and_after_more_training_stays_apart(self, tmp_path):
        rows = [f"model {digest},Toy-v0,{{}},default,True,0,1,1,,0\n" for digest in ("aaaaaa", "bbbbbb")]
        make_run(tmp_path / "a", files={"results.csv": RESULTS + "".join(rows)})
        [chart] = charts(sections(tmp_path)[0]).values()
        assert [bar.label for bar in chart.bars] == ["model aaaaaa", "model bbbbbb"]


class TestGroups:
    def test_runs_are_grouped_by_settings_and_labelled_by_what_differs(self, tmp_path):
        make_run(tmp_path / "a", gamma=1, run={"eval_every": 5})
        make_run(tmp_path / "b", gamma=1.0, run={"eval_every": 7})
        make_run(tmp_path / "c", gamma=0.9)
        make_run(tmp_path / "d", gamma=0.5, algorithm="dqn")
        make_run(tmp_path / "more" / "e", gamma=0.5, env="Other-v0")
        found = sections(tmp_path, tmp_path / "a")
        assert [(each.env, {g.label: [run.name for run in g.runs] for g in each.groups}) for each in found] == [
            ("Toy-v0", {"PPO gamma=1": ["a", "b"], "PPO gamma=0.9": ["c"], "DQN": ["d"]}),
            ("Other-v0", {"PPO": ["more/e"]}),
        ]

    def test_labels_stay_short_and_distinct(self, tmp_path):
        make_run(tmp_path / "a", **dict.fromkeys("pqrst", 0))
        make_run(tmp_path / "b", **dict.fromkeys("pqrst", 1))
        make_run(tmp_path / "c", **dict.fromkeys("pqrs", 1), t=2)
        labels = [group.label for group in group_runs(read(tmp_path))]
        assert labels == ["PPO p=0, q=0, r=0, t=0", "PPO p=1, q=1, r=1, t=1", "PPO p=1, q=1, r=1, t=2"]

    def test_a_repeated_seed_is_pointed_out(self, tmp_path):
        make_run(tmp_path / "a", seed=1)
        make_run(tmp_path / "b", seed=1)
        assert "share the seed 1" in group_runs(read(tmp_path))[0].problems[0]

    def test_runs_without_settings_stay_apart_on_their_env(self, tmp_path):
        for name in "ab":
            make_run(tmp_path / name, files={"params.json": "", "monitor.csv": '#{"env_id": "E"}\nr,l,t\n1,1,1\n'})
        [section] = sections(tmp_path)
        assert (section.env, [group.label for group in section.groups]) == ("E", ["a", "b"])


class TestLiveAndDamagedRuns:
    @pytest.mark.filterwarnings("ignore:The last row")
    def test_a_run_cut_at_any_byte_is_read_without_complaint(self, tmp_path):
        files = evaluations((10, "default", 5)) | {
            "monitor.csv": "#{}\nr,l,t\n125,10,1\n",
            "progress.csv": "time/total_timesteps,time/fps\n10,300\n",
            "results.csv": RESULTS + "m,Toy-v0,{},default,True,0,1,1,,0\n",
        }
        folder = make_run(tmp_path / "a")
        for end in range(max(map(len, files.values())) + 1):
            for padding in ("", "\0\0"):
                for name, text in files.items():
                    (folder / name).write_text(text[:end] + padding)
                [run] = read(folder)
                assert not run.problems
                assert list(run.episodes.get("r", [])) in ([], [125])
                plan_sections(group_runs([run]))

    @pytest.mark.parametrize("name", ["out.html", "out.png"])
    def test_a_run_that_has_only_claimed_its_folder(self, tmp_path, name):
        (tmp_path / "params.json").touch()
        assert write_report(tmp_path, tmp_path / name).stat().st_size

    def test_an_unreadable_file_is_named_and_the_rest_is_shown(self, tmp_path):
        files = {"params.json": '{"env": ', "progress.csv": "time/total_timesteps\n1\nabout 2\n"}
        make_run(tmp_path / "a", [1, "inf", 3], files)
        with pytest.warns(UserWarning, match=r"params\.json|progress\.csv|monitor\.csv") as caught:
            page = Page(write_report(tmp_path, tmp_path / "out.html"))
        assert len(caught) == 3
        assert all(each in page.text for each in ("not valid JSON", "'about 2'", "no finite return", "Training return"))

    @pytest.mark.slow
    def test_a_million_episodes_give_a_small_page(self, tmp_path):
        rows = "".join(f"{each}.5,10,1.25\n" for each in range(1000)) * 1000
        make_run(tmp_path / "a", files={"monitor.csv": f"#{{}}\nr,l,t\n{rows}12.5,1"})
        out = write_report(tmp_path, tmp_path / "out.html")
        assert {"1,000,000", "10,000,000", "500"} <= set(Page(out).texts)
        assert out.stat().st_size < 50_000


NASTY = "_<script>&\"'$\\frac{$"


@pytest.fixture(scope="module")
def nasty_run(tmp_path_factory):
    quoted = '"' + NASTY.replace('"', '""') + '"'
    files = evaluations((10, "default", 5), (10, quoted, 1)) | {
        "progress.csv": f'time/total_timesteps,"train/loss{quoted[1:]}\n1,2\n',
        "recordings/episode-1.gif": GIF,
        "recordings/episode-2.mp4": MP4,
        "recordings/episode-3 & 4.ttyrec.bz2": b"",
    }
    layers = [
        {"name": NASTY, "type": "Linear", "shape": [64, 4], "parameters": 320},
        {"name": "act", "type": "Tanh", "shape": None, "parameters": 0},
    ]
    params = {"env": NASTY, "layers": layers, NASTY: NASTY, "odd": "\0\x1b\ud800"}
    return make_run(tmp_path_factory.mktemp("runs") / "a&b $x$", [1, 2], files, **params)


@pytest.fixture(scope="module")
def page(nasty_run):
    return Page(write_report(nasty_run, nasty_run.parent / "out.html"))


class TestPage:
    def test_users_text_stays_text(self, page):
        assert "script" not in page.tags
        # The title, the legend, the bar, its row of numbers, the layer, and the setting's name and value.
        assert page.texts.count(NASTY) >= 7
        assert "a&b $x$" in page.texts
        assert ("aria-label", f"train/loss{NASTY}".lower()) in page.attributes
        assert "\0" not in page.text

    def test_it_needs_nothing_else(self, page):
        assert not {"link", "iframe", "object", "embed"} & set(page.tags)
        ids = [value for name, value in page.attributes if name == "id"]
        assert len(ids) == len(set(ids))
        for name, value in page.attributes:
            if name.endswith(("src", "href")):
                assert value.startswith("data:") or value[1:] in ids
            assert "://" not in value
        assert "url(" not in page.text

    def test_layers_and_recordings(self, page, nasty_run):
        assert {"64 × 4", "320 parameters", "Tanh"} <= set(page.texts)
        assert [base64.b64decode(src.partition(",")[2]) for name, src in page.attributes if name == "src"] == [GIF, MP4]
        assert f"paceline play '{nasty_run / 'recordings' / 'episode-3 & 4.ttyrec.bz2'}'" in page.texts

    def test_the_picture_ignores_the_users_matplotlib_settings(self, nasty_run, tmp_path):
        with matplotlib.rc_context({"text.usetex": True}):
            out = write_report(nasty_run, tmp_path / "out.PNG")
            assert matplotlib.rcParams["text.usetex"]
        with Image.open(out) as image:
            assert image.format == "PNG"
            assert (0, 0x72, 0xB2) in [colour for _, colour in image.convert("RGB").getcolors(2**20)]

    def test_runs_share_the_room_for_finished_videos(self, tmp_path, monkeypatch):
        monkeypatch.setattr(recordings, "MAX_EMBEDDED_BYTES", 350)
        videos = {f"recordings/episode-{number}.mp4": MP4 for number in (1, 2, 10)}
        make_run(tmp_path / "a", files=videos | {"recordings/episode-11.mp4": MP4[:50]})
        make_run(tmp_path / "b", files=videos)
        chosen = [(file.parts[-3], file.stem) for file in recordings.choose_videos(read(tmp_path))]
        assert chosen == [("a", "episode-10"), ("b", "episode-10"), ("a", "episode-1")]


class TestWriting:
    @pytest.mark.parametrize("name", ["out.html", "out.png"])
    def test_it_replaces_only_a_report(self, tmp_path, name):
        run, out = make_run(tmp_path / "a"), tmp_path / name
        write_report(run, write_report(run, out))
        out.write_text("mine")
        with pytest.raises(FileError, match="isn't a Paceline report"):
            write_report(run, out)
        assert out.read_text() == "mine"

    def test_mistakes_name_their_cause(self, tmp_path):
        out = tmp_path / "out.html"
        with pytest.raises(FileError, match="holds no run"):
            write_report(tmp_path, out)
        run = make_run(tmp_path / "a")
        for runs, destination, error, message in [
            (run, run / "monitor.csv", SettingError, "must end in"),
            (run, run, FileError, "is a folder"),
            ([], out, SettingError, "at least one"),
            ([run, tmp_path / "typo"], out, FileError, "There is no folder"),
            (run / "params.json", out, FileError, "is a file"),
        ]:
            with pytest.raises(error, match=message):
                write_report(runs, destination)
        assert not out.exists()

    def test_without_matplotlib(self, tmp_path, monkeypatch):
        monkeypatch.setitem(sys.modules, "matplotlib", None)
        with pytest.raises(MissingExtraError, match=r"\[report\]"):
            write_report(make_run(tmp_path / "a"), tmp_path / "out.html")

    def test_the_command(self, tmp_path, monkeypatch):
        make_run(tmp_path / "a")
        monkeypatch.chdir(tmp_path)
        app = typer.Typer()
        app.command()(report)
        assert CliRunner().invoke(app, ["a"]).output == "Wrote report.html\n"
        assert CliRunner().invoke(app, ["a", "report.html", "--out", "new/a.png"]).exit_code == 0
        assert (tmp_path / "new" / "a.png").exists()

    def test_it_imports_no_torch_and_matplotlib_only_when_it_draws(self, tmp_path):
        make_run(tmp_path / "a")
        code = (
            "import sys, paceline.cli.report; from paceline.reporting.report import write_report\n"
            "assert 'matplotlib' not in sys.modules; write_report('a'); assert 'torch' not in sys.modules"
        )
        subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
