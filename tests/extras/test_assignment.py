"""Each blank's check passes right answers and fails wrong ones, while every other is blank."""

import ast
import os
import re
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import assignment
import pytest
import torch._dynamo  # noqa: F401  # pytester would unload it after each check.
from helpers import make_flags, read_checkpoint

ORIGINAL = assignment.read_text("dqn.py")
DOUBLE_DQN = "DoubleDQN.td_target"

# Written as a student might, and not as dqn.py has them. The targets and sample are one-step.
RIGHT_ANSWERS = {
    "QNetwork.features": """
        x = self.scale(states)
        for i in range(len(self.body)):
            x = torch.relu(self.body[i](x))
        return self.norm(self.dense(x.reshape(len(x), -1))).relu()""",
    "Agent.act": """
        q = self.online(torch.tensor(state).unsqueeze(0).to(self.device))[0]
        return int(rng.choice(len(q))) if rng.uniform() < epsilon else q.argmax().item()""",
    "Agent.td_target": """
        best, _ = self.target(batch.next_states).max(1)
        y = batch.rewards + self.config.gamma * best
        return torch.where(batch.terminals.bool(), batch.rewards, y)""",
    "Agent.td_errors": """
        mask = F.one_hot(batch.actions, self.n_actions)
        return self.td_target(batch) - (self.online(batch.states) * mask).sum(1)""",
    "Agent.loss": """
        q = self.online(batch.states)[torch.arange(len(batch.actions)), batch.actions]
        d = self.td_target(batch) - q
        huber = torch.where(d.abs() <= 1, d**2 / 2, d.abs() - 0.5)
        return (d**2 if self.config.loss == "squared" else huber).sum()""",
    "Agent.learn": """
        for group in self.optimizer.param_groups if self.config.lr_steps else []:
            group["lr"] = self.learning_rate(step)
        self.online.zero_grad()
        self.online.train()
        loss = self.loss(batch.to(self.device))
        loss.backward()
        self.optimizer.step()
        self.online.eval()
        return loss.detach()""",
    "Agent.sync_target": """
        self.target = copy.deepcopy(self.online).requires_grad_(False)""",
    "epsilon_at": """
        if step <= config.warmup_steps:
            return 1
        steps = config.warmup_steps, config.warmup_steps + config.epsilon_steps
        return float(np.interp(step, steps, (config.epsilon_start, config.epsilon_end)))""",
    "ReplayMemory.choose": """
        return rng.choice(np.arange(self.count)[-self.size:], n)""",
    "ReplayMemory.states": """
        images = self.ring["image"]
        stacks = np.zeros((len(indices), self.stack_size, *images.shape[1:]), images.dtype)
        for stack, t in zip(stacks, indices):
            episode_step = self.ring["episode_step"][t % len(images)]
            for offset in range(min(self.stack_size, episode_step + 1)):
                stack[-1 - offset] = images[(t - offset) % len(images)]
        return stacks.reshape(-1, *self.shape)""",
    "ReplayMemory.sample": """
        rows = []
        for t in self.choose(n, rng):
            slot = self.ring[t % len(self.ring)]
            state, next_state = self.states(np.array([t, t + 1]))
            next_state = self.final_states.get(t, next_state) * (not slot["terminal"])
            rows.append((state, slot["action"], slot["reward"], next_state, slot["terminal"]))
        return Batch(*(torch.tensor(np.array(column)) for column in zip(*rows)))""",
    "preprocess": """
        grey = (np.where(earlier > later, earlier, later) * LUMINANCE).sum(axis=2)
        return np.rint(resize_image(grey, crop=crop)).astype("uint8")""",
    "box_average": """
        return torch.eye(old).repeat_interleave(new, dim=0).view(new, old, old).mean(dim=1)""",
    "RMSProp.step": """
        for group in self.param_groups:
            for p in [p for p in group["params"] if p.grad is not None]:
                state = self.state[p]
                m = state["mean"] = 0.95 * state.get("mean", 0) + 0.05 * p.grad
                v = state["square"] = 0.95 * state.get("square", 0) + 0.05 * p.grad**2
                p -= group["lr"] * p.grad / (v - m**2 + 0.01).sqrt()""",
    DOUBLE_DQN: """
        actions = self.online(batch.next_states).argmax(1)
        values = self.target(batch.next_states)[range(len(actions)), actions]
        return batch.rewards + self.config.gamma * (1 - batch.terminals) * values""",
}

# The classic mistakes, each as one change to a right answer.
MISTAKES = [
    ("QNetwork.features", "self.scale(states)", "states.float()"),
    ("QNetwork.features", ").relu()", ")"),
    ("Agent.act", "< epsilon", "> epsilon"),
    ("Agent.act", "self.online", "self.target"),
    ("Agent.act", "rng.choice", "np.random.choice"),
    ("Agent.td_target", "self.target", "self.online"),
    ("Agent.td_target", "next_states", "states"),
    ("Agent.td_target", "batch.rewards, y)", "y, y)"),  # bootstraps through a terminal
    ("Agent.td_target", "max(1)", "max(1, keepdim=True)"),  # [B] against [B, 1]
    ("Agent.td_target", "self.config.gamma", "0.99"),
    ("Agent.td_errors", "sum(1)", "sum(1, keepdim=True)"),
    ("Agent.loss", ".sum()", ".mean()"),
    ("Agent.loss", "d.abs() - 0.5", "d.clamp(-1, 1) ** 2 / 2"),  # zeroes the gradient
    ("Agent.loss", "- q", "- q[:, None]"),
    ("Agent.loss", '"squared"', '"never"'),
    ("Agent.learn", "self.online.zero_grad()", "pass"),
    ("Agent.sync_target", "copy.deepcopy", "copy.copy"),
    ("epsilon_at", "config.warmup_steps + ", ""),
    ("ReplayMemory.choose", "self.count", "self.count - 1"),  # never samples the newest
    ("ReplayMemory.states", "episode_step + 1", "t + 1"),  # A stack crosses episodes.
    ("ReplayMemory.sample", "self.final_states", "{}"),  # The next game follows a time limit.
    ("ReplayMemory.sample", "t + 1]", "t]"),
    ("preprocess", "earlier, later) *", "later, later) *"),
    ("preprocess", "* LUMINANCE", "/ 3"),
    ("preprocess", "np.rint", "np.floor"),
    ("preprocess", "crop=crop)", "crop=False)"),
    ("preprocess", "crop=crop)", "crop=crop) / 255"),  # The network scales them too.
    ("box_average", "mean", "sum"),
    ("RMSProp.step", "(v - m**2 + 0.01).sqrt()", "((v - m**2).sqrt() + 0.01)"),
    ("RMSProp.step", "v - m**2", "v"),
    (DOUBLE_DQN, "self.online", "self.target"),  # plain DQN
    (DOUBLE_DQN, "self.target", "self.online"),
    (DOUBLE_DQN, "online(batch.next_states)", "online(batch.states)"),
    (DOUBLE_DQN, "(1 - batch.terminals)", "1"),
]


def get_original_body(name):
    return "\n".join(map(ast.unparse, assignment.find_function(ORIGINAL, name).body[1:]))


def fill_blanks(files, answers):
    """Returns the files with these bodies in their blanks."""
    files = dict(files)
    for name, body in answers.items():
        file_name = "double_dqn.py" if name == DOUBLE_DQN else "dqn.py"
        files[file_name] = assignment.replace_body(files[file_name], name, textwrap.dedent(body))
    return files


def solve_assignment(names):
    """The files of an assignment that a student has completed."""
    answers = {name: RIGHT_ANSWERS[name] for name in [*names, DOUBLE_DQN]}
    return fill_blanks(assignment.make_files(names), answers)


def write_files(files):
    for file_name, text in files.items():
        Path(file_name).write_text(text, encoding="utf-8")


@pytest.fixture(scope="module")
def blank_files():
    return assignment.make_files(list(assignment.BLANKS))


@pytest.fixture
def import_module(monkeypatch):
    """Runs a student's file as a module. In this process, because torch is slow to import."""

    def import_source(name, files):
        module = types.ModuleType(name)
        monkeypatch.setitem(sys.modules, name, module)
        exec(files[f"{name}.py"], vars(module))
        return module

    return import_source


@pytest.fixture
def run_tests(import_module, monkeypatch, pytester):
    """Runs a student's tests on these files, and returns pytest's exit code."""

    def run(files, *arguments):
        write_files(files)
        import_module("dqn", files)
        import_module("double_dqn", files)
        for name in "test_dqn", "test_double_dqn":
            monkeypatch.delitem(sys.modules, name, raising=False)

        # Without assertion rewriting, collection is several times faster.
        return pytester.inline_run(*arguments, "-x", "--tb=line", "--assert=plain").ret

    return run


@pytest.fixture
def run_check(blank_files, run_tests):
    """Runs one blank's check on this answer, while every other function is blank."""

    def run(name, body):
        files = fill_blanks(blank_files, {name: body})
        if name == DOUBLE_DQN:
            return run_tests(files, "test_double_dqn.py")
        return run_tests(files, "test_dqn.py", "-k", assignment.BLANKS[name].test_prefix)

    return run


# ---- The checks ----


@pytest.mark.parametrize("name", RIGHT_ANSWERS)
def test_a_blank_fails_its_check(run_check, name):
    assert run_check(name, "raise NotImplementedError") == pytest.ExitCode.TESTS_FAILED


@pytest.mark.parametrize("name", assignment.BLANKS)
def test_the_original_body_passes_its_check(run_check, name):
    assert run_check(name, get_original_body(name)) == pytest.ExitCode.OK


@pytest.mark.parametrize("name", RIGHT_ANSWERS)
def test_another_right_answer_passes_its_check(run_check, name):
    assert run_check(name, RIGHT_ANSWERS[name]) == pytest.ExitCode.OK


@pytest.mark.parametrize("name, right, wrong", MISTAKES)
def test_a_classic_mistake_fails_its_check(run_check, name, right, wrong):
    assert right in RIGHT_ANSWERS[name]
    mistake = RIGHT_ANSWERS[name].replace(right, wrong)
    assert run_check(name, mistake) == pytest.ExitCode.TESTS_FAILED


def test_one_step_answers_to_every_blank_pass_the_other_tests_too(run_tests):
    files = solve_assignment(list(assignment.BLANKS))
    selection = "not (learned or five_lines or never_presses_fire)"  # the slow tests
    assert run_tests(files, "test_dqn.py", "-k", selection) == pytest.ExitCode.OK


def test_the_students_tests_use_only_part_1_and_hold_no_formula(blank_files):
    part_2 = ast.parse(ORIGINAL[ORIGINAL.index("\n# Part 2") :])
    part_2_names = {x.name for x in part_2.body if isinstance(x, ast.FunctionDef | ast.ClassDef)}
    tests = blank_files["test_dqn.py"]

    assert not part_2_names & set(re.findall(r"\bdqn\.(\w+)", tests))
    for fragment in "0.95", "sqrt", "0.587", "LUMINANCE", "np.maximum", "gather", "argmax":
        assert fragment not in tests


# ---- n-step returns ----


@pytest.mark.parametrize("name", sorted(assignment.ONE_STEP_NAMES))
def test_a_one_step_answer_refuses_n_step_returns_by_name(import_module, name):
    files = solve_assignment([name])
    student_dqn = import_module("dqn", files)
    flags = make_flags(preset="quick")

    with pytest.raises(SystemExit, match="--n-step 1"):
        student_dqn.main(argv=flags)
    assert not os.listdir()

    student_dqn.main(argv=[*flags, "--n-step", "1"])
    assert read_checkpoint()["step"] == 200

    assert "--n-step 1" in files["README.md"]
    assert "span" not in files["README.md"]


def test_other_blanks_allow_n_step_returns_except_in_double_dqn(import_module):
    files = solve_assignment(["Agent.loss"])
    student_dqn = import_module("dqn", files)
    double_dqn = import_module("double_dqn", files)

    with pytest.raises(SystemExit, match="--n-step 1"):
        student_dqn.main(double_dqn.DoubleDQN, make_flags(n_step=3))

    student_dqn.main(argv=make_flags(n_step=3))
    assert read_checkpoint()["step"] == 200


# ---- The directory ----


def test_the_handout_gives_the_line_of_each_todo(blank_files):
    handout = blank_files["README.md"]
    line_numbers = dict(re.findall(r"`([\w.]+)`,(?: at)? line (\d+)", handout))
    assert list(line_numbers) == [*assignment.BLANKS, DOUBLE_DQN]

    for name, line_number in line_numbers.items():
        source = blank_files["double_dqn.py" if name == DOUBLE_DQN else "dqn.py"]
        function = assignment.find_function(source, name)

        assert function.lineno < int(line_number) < function.end_lineno
        assert "TODO" in source.split("\n")[int(line_number) - 1]
        assert ast.get_docstring(function) in handout


def test_no_file_names_a_file_that_is_missing(blank_files):
    output_names = {"train.csv", "eval.csv", "code.csv", "part_1.py"}
    placeholders = {"file.py", "path/to/file.py", "my_agent.py"}

    for file_name, text in blank_files.items():
        names = set(re.findall(r"[\w/]+\.(?:py|md|csv|txt|toml|ipynb)\b", text))
        assert names <= {*blank_files, *output_names, *placeholders}, file_name
        assert not re.findall(r"\b(?:docs|extras|tests)/\S*", text), file_name


def test_every_import_is_in_the_directory_or_the_requirements(blank_files):
    packages = re.findall(r"(?m)^\w+", blank_files["requirements.txt"].replace("-", "_"))
    sources = {name[:-3]: text for name, text in blank_files.items() if name.endswith(".py")}

    for name, source in sources.items():
        modules = re.findall(r"(?m)^ *(?:import|from(?= \S+ import)) (\w+)", source)
        assert set(modules) <= {*sys.stdlib_module_names, *packages, *sources}, name


def test_the_default_assignment_runs_the_handouts_first_experiment_alone(monkeypatch):
    assignment.main(["--out", "."])
    assert Path("dqn.py").read_text(encoding="utf-8").count("# TODO") == 6
    write_files(solve_assignment(assignment.DEFAULT_NAMES))

    handout = Path("README.md").read_text(encoding="utf-8")
    sweep, plot = re.findall(r"(?m)^python ((?:sweep|plot)\.py .*)", handout)[:2]
    sweep += " --seeds 1 --steps 200 --warmup-steps 100 --eval-episodes 1"

    monkeypatch.delenv("PYTHONPATH")
    for command in sweep, plot:
        subprocess.run([sys.executable, *command.split()], check=True)

    agents = {read_checkpoint(path)["config"]["agent"] for path in Path("runs/double").iterdir()}
    assert agents == {"Agent", "DoubleDQN"}
    assert Path("double.png").read_bytes().startswith(b"\x89PNG")


def test_an_unknown_name_is_refused_before_anything_is_written():
    with pytest.raises(SystemExit, match="Agent.fly.*Agent.act"):
        assignment.main(["--out", "hw", "Agent.fly"])
    assert not os.listdir()


def test_a_directory_that_is_not_empty_is_refused():
    assignment.main(["--out", "hw", "td_target"])
    with pytest.raises(SystemExit, match="--out"):
        assignment.main(["--out", "hw"])
    assert Path("hw/dqn.py").read_text(encoding="utf-8").count("# TODO") == 1
