"""An edit to Part 1 works under the runner. Each test edits and imports a copy of dqn.py."""

import importlib.util
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import PONG, SHORT_RUN, make_flags, read_log
from runner_helpers import read_column

import dqn

SHORT_PONG_RUN = SHORT_RUN | {"env": PONG, "steps": 60, "eval_episodes": 1, "eval_cap": 5}


@pytest.fixture
def import_edited(monkeypatch):
    """Replaces the one match of a pattern in Part 1, and returns the edited module."""

    def import_copy(pattern, replacement):
        source = Path(dqn.__file__).read_text(encoding="utf-8")
        part_1, marker, part_2 = source.partition("\n# Part 2")
        part_1, match_count = re.subn(pattern, replacement, part_1, flags=re.MULTILINE)
        assert match_count == 1, f"{pattern} must match one line of Part 1"

        path = Path("edited_dqn.py").absolute()
        path.write_text(part_1 + marker + part_2, encoding="utf-8")
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, path.stem, module)
        spec.loader.exec_module(module)
        return module

    return import_copy


@pytest.fixture
def import_with_field(import_edited):
    return lambda declaration: import_edited(r"^    gamma: ", f"    {declaration}\n    gamma: ")


# ---- The network and the constants ----


def test_view_can_replace_flatten(import_edited):
    edited = import_edited(r"x\.flatten\(start_dim=1\)", "x.view(len(x), -1)")

    edited.train(edited.Config(**SHORT_PONG_RUN))

    assert np.isfinite(read_column("eval", "mean_max_q")[0])


@pytest.mark.parametrize(
    "name, value, settings, shape",
    [
        ("STACK_SIZE", 1, {}, (1, 84, 84)),
        ("IMAGE_SIZE", 64, {"preset": "quick", "crop": True}, (4, 64, 64)),
    ],
)
def test_one_edit_changes_the_shape_of_a_state(import_edited, name, value, settings, shape):
    edited = import_edited(rf"^{name} = \d+", f"{name} = {value}")

    edited.train(edited.Config(**SHORT_PONG_RUN | settings))
    agent = edited.resume("run", steps=68)

    assert agent.replay.sample(2, np.random.default_rng(0)).next_states.shape == (2, *shape)
    assert read_column("eval", "step") == [60, 68]


# ---- Settings ----


@pytest.mark.parametrize(
    "declaration, expected",
    [
        ("added: float = -1.5", -1.5),
        ("added: int = -10", -10),
        ("added: int = 0", 0),
        ("added: float = float('-inf')", -np.inf),
        ("added: float = None", None),
        ("added: bool = True", True),
        ("added: str = 'first'", "first"),
        ("added: str | None = 'first'", "first"),
        ("added: tuple = (64, 64)", (64, 64)),
        ("added: Any = abs", abs),
    ],
)
def test_a_new_field_keeps_any_default_in_training_and_resuming(
    import_with_field, declaration, expected
):
    edited = import_with_field(declaration)

    assert edited.train(edited.Config(**SHORT_RUN)).config.added == expected
    assert edited.resume("run").config.added == expected


@pytest.mark.parametrize(
    "declaration, flag, expected",
    [
        ("added: float = 1.0", "--added=-2.5", -2.5),
        ("added: int = -10", "--added=-1e3", -1000),
        ("added: float | None = None", "--added=0.5", 0.5),
        ("added: str | None = None", "--added=second", "second"),
        ("added: Literal[1, 2] = 1", "--added=2", 2),
        ("added: bool = True", "--no-added", False),
    ],
)
def test_a_new_field_gets_a_flag(import_with_field, declaration, flag, expected):
    edited = import_with_field(declaration)

    edited.main(argv=[*make_flags(), flag])

    assert edited.resume("run").config.added == expected


def test_a_run_from_before_a_new_field_resumes_with_its_default(import_with_field):
    dqn.main(argv=make_flags())
    edited = import_with_field("added: int = -10")

    assert edited.resume("run", steps=210).config.added == -10


def test_a_preset_that_overrides_an_edited_default_is_visible(import_edited, capsys):
    edited = import_edited(r"^    lr: float = [\d.]+", "    lr: float = 0.125")
    preset_lr = dqn.PRESETS["classic"]["lr"]
    assert edited.Config(env=PONG).lr == 0.125

    agent = edited.train(edited.Config(**SHORT_RUN))
    first_line = capsys.readouterr().out.splitlines()[0]
    assert agent.config.lr == preset_lr
    assert re.search(rf"classic.*\blr\W+{preset_lr}", first_line)

    with pytest.raises(SystemExit):
        edited.main(argv=["--help"])
    help_text = " ".join(capsys.readouterr().out.split())
    assert re.search(rf"--lr LR [^-]*0\.125[^-]*classic\W+{preset_lr}", help_text)

    assert "preset" in edited.Hyperparameters.__doc__


# ---- The logs ----


def test_the_log_has_the_epsilon_that_an_edited_loop_used(import_edited):
    edited = import_edited(r"epsilon = epsilon_at\(step, config\)", "epsilon = 0.999**step")

    edited.train(edited.Config(**SHORT_RUN))

    expected = [0.999**step for step in read_column("train", "step")]
    assert read_column("train", "epsilon") == pytest.approx(expected)


def test_a_metric_of_none_is_an_empty_cell(import_edited):
    edited = import_edited(r"^        return \{\}$", '        return {"q": self.mean_max_q()}')

    edited.train(edited.Config(**SHORT_RUN))

    first, *_, last = read_log("train")
    assert first["q"] == ""
    assert np.isfinite(float(last["q"]))


def test_an_edit_changes_the_hash_in_code_csv(import_with_field):
    dqn.main(argv=make_flags())

    import_with_field("added: int = 0").resume("run")

    before, after = read_log("code")
    assert before["hash"] != after["hash"]
