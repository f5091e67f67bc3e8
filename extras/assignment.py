"""Writes an assignment: dqn.py with some functions blanked, tests, a handout and its experiments.

    python extras/assignment.py --out hw
    python extras/assignment.py --out hw Agent.td_target Agent.loss

Each blank has a check that passes as soon as it is right, whatever the other blanks hold.
"""

import argparse
import ast
import re
import sys
import textwrap
import tomllib
from pathlib import Path
from string import Template
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]


class Blank(NamedTuple):
    test_prefix: str  # of the tests in test_dqn.py that are its check
    hint: str  # the names that an answer needs


BLANKS = {
    "QNetwork.features": Blank(
        "test_features_", "Use `self.scale`, `self.body`, `self.dense` and `self.norm`."
    ),
    "Agent.act": Blank(
        "test_act_",
        "`self.online` is Q: it takes a tensor of states, [B, S], on `self.device`, and returns"
        " [B, A]. `state` is one numpy array, [S], already of the right dtype. A is"
        " `self.n_actions`. Sample from `rng`, a numpy `Generator`, and return an `int`.",
    ),
    "Agent.td_target": Blank(
        "test_td_target_",
        "`self.target` is Q_target: it takes states, [B, S], and returns [B, A]. γ is"
        " `self.config.gamma`. Return a tensor of shape [B].",
    ),
    "Agent.td_errors": Blank(
        "test_td_errors_",
        "`self.online` is Q, and `self.td_target(batch)` is y. Return a tensor of shape [B].",
    ),
    "Agent.loss": Blank(
        "test_loss_",
        "`self.td_errors(batch)` is δ, of shape [B], and the choice is `self.config.loss`. Return a"
        " scalar tensor.",
    ),
    "Agent.learn": Blank(
        "test_learn_",
        "`self.loss` is L, for a batch on `self.device`. The optimiser's lr is in"
        " `self.optimizer.param_groups`, and `self.learning_rate(step)` is its schedule.",
    ),
    "Agent.sync_target": Blank(
        "test_sync_target_", "`self.online` is Q, and `self.target` is Q_target."
    ),
    "epsilon_at": Blank(
        "test_epsilon_at_", "The settings are in `config`. `epsilon_steps` may be 0."
    ),
    "ReplayMemory.choose": Blank(
        "test_choose_",
        "Use `self.count` and `self.size`. Sample from `rng`, and return a numpy array.",
    ),
    "ReplayMemory.states": Blank(
        "test_states_",
        "The docstring of `ReplayMemory` draws `self.ring`. A state has `self.stack_size` images"
        " and the shape `self.shape`. Return a numpy array of the images' dtype. For a t that has"
        " not arrived yet, any state will do, but do not raise an error.",
    ),
    "ReplayMemory.sample": Blank(
        "test_sample_",
        "The docstring of `ReplayMemory` draws the ring. `self.choose(n, rng)` and"
        " `self.states(indices)` return numpy arrays, and `self.final_states` is a dict of them."
        " `states` accepts any t, even one that has not arrived yet. The reward of t is"
        ' `self.ring["reward"][t % len(self.ring)]`, and likewise for `"action"` and `"terminal"`.'
        " Return `Batch(states, actions, rewards, next_states, terminals)`, of CPU tensors that"
        " keep the arrays' dtypes.",
    ),
    "preprocess": Blank(
        "test_preprocess_",
        "The screens are numpy bytes, [height, width, 3]. The max is element by element, and the"
        " product sums over the three colours. `LUMINANCE` is given, and so is `resize_image`,"
        " from numpy to numpy. Return uint8 [84, 84].",
    ),
    "box_average": Blank("test_box_average_", "Each row sums to 1. Return a float32 tensor."),
    "RMSProp.step": Blank(
        "test_rmsprop_",
        "g is `θ.grad`, which may be `None`. `self.state[θ]` starts empty, and you choose its keys."
        " Change θ in place.",
    ),
}
DEFAULT_NAMES = [
    "Agent.act",
    "Agent.td_target",
    "Agent.loss",
    "ReplayMemory.sample",
    "preprocess",
    "RMSProp.step",
]
ONE_STEP_NAMES = {"Agent.td_target", "ReplayMemory.sample"}  # Their answers need not use spans.

EXPERIMENT_FILES = ["sweep.py", "plot.py", "run_logs.py", "nature_scores.csv"]  # in extras/
EXTRA_PACKAGES = ["pytest", "matplotlib", "pandas", "scipy", "seaborn", "tqdm"]
TEST_CUTOFF = "\n# ---- Not in the assignment ----"

BLANK_BODY = """\
# TODO: write {name}.
# Check: python -m pytest test_dqn.py -k {test_prefix}
raise NotImplementedError"""

SECTION = """
### {number}. `{name}`, line {line_number}

```text
{docstring}
```

{hint}

Check: `python -m pytest test_dqn.py -k {test_prefix}`
"""

# It goes in replay, which every training run creates first, and which evaluation never creates.
N_STEP_GUARD = """\
if config.n_step > 1:  # In this assignment, td_target and sample are one-step.
    raise SystemExit(f"error: n_step is {config.n_step}, but must be 1: add --n-step 1")

"""

N_STEP_NOTE = """
Your answers are one-step, so this `dqn.py` refuses n-step returns. `--preset quick`, the faster
settings for Atari, turns those on: add `--n-step 1` to it.
"""

DOUBLE_DQN = '''\
"""Double DQN (van Hasselt et al. 2016): Q selects the next action, and Q_target evaluates it."""

import torch

import dqn


class DoubleDQN(dqn.Agent):
    def __init__(self, config: dqn.Hyperparameters, shape: tuple, n_actions: int):
        # The equation in td_target is one-step.
        dqn.require(config.n_step == 1, f"n_step is {config.n_step}, but must be 1: add --n-step 1")
        super().__init__(config, shape, n_actions)

    @torch.no_grad()
    def td_target(self, batch: dqn.Batch) -> torch.Tensor:
        """y = r + γ · (1 − terminal) · Q_target(s', a*), where a* = argmax Q(s', a')

        Q is self.online, Q_target is self.target, and γ is self.config.gamma. y has shape [B].
        """
        # TODO: write DoubleDQN.td_target.
        # Check: python -m pytest test_double_dqn.py
        raise NotImplementedError


if __name__ == "__main__":
    dqn.main(DoubleDQN)
'''

DOUBLE_DQN_TEST = '''\
"""The check of double_dqn.py. It passes as soon as that is right, whatever is blank in dqn.py."""

import torch
from double_dqn import DoubleDQN
from test_dqn import make_table_agent, make_table_batch


def test_the_online_network_selects_the_next_action_and_the_target_network_evaluates_it():
    online = [[1.0, 2.0], [7.0, 0.0], [5.0, 6.0]]
    target = [[50.0, 20.0], [10.0, 40.0], [80.0, 30.0]]
    agent = make_table_agent(online, target, DoubleDQN, env="CartPole-v1", gamma=0.9)
    batch = make_table_batch(3, rewards=[1.0, 2.0, 3.0], terminals=[0, 1, 0])

    # The transitions go from state 0 to 1, from 1 to 2, and from 2 to 0.
    expected = torch.tensor([1 + 0.9 * 10, 2, 3 + 0.9 * 20])
    torch.testing.assert_close(agent.td_target(batch), expected)
'''

# ---- Editing source code ----


def find_function(source: str, name: str) -> ast.FunctionDef:
    """`name` is a function's, or Class.method."""
    statements = ast.parse(source).body
    for part in name.split("."):
        (node,) = (
            x for x in statements if isinstance(x, ast.ClassDef | ast.FunctionDef) if x.name == part
        )
        statements = node.body
    assert isinstance(node, ast.FunctionDef)
    return node


def get_docstring(source: str, name: str) -> str:
    return ast.get_docstring(find_function(source, name)) or ""


def get_todo_line_number(source: str, name: str) -> int:
    return source[: source.index(f"# TODO: write {name}.")].count("\n") + 1


def replace_body(source: str, name: str, body: str) -> str:
    """The source with another body for this function, below its docstring."""
    function = find_function(source, name)
    docstring = function.body[0]

    lines = source.split("\n")
    indented_body = textwrap.indent(body, " " * docstring.col_offset)
    lines[docstring.end_lineno : function.end_lineno] = [indented_body]
    return "\n".join(lines)


def remove_n_step_paragraph(source: str, name: str) -> str:
    """The source without the last paragraph of this function's docstring, about n-step returns."""
    docstring = ast.get_docstring(find_function(source, name), clean=False) or ""
    one_step_docstring = re.sub(r"\n\n *Option:.*n-step.*(?=\n *$)", "", docstring, flags=re.DOTALL)
    return source.replace(docstring, one_step_docstring)


def insert_n_step_guard(source: str) -> str:
    first_statement = find_function(source, "ReplayMemory.__init__").body[0]
    guard = textwrap.indent(N_STEP_GUARD, " " * first_statement.col_offset)

    lines = source.split("\n")
    lines[first_statement.lineno - 1] = guard + lines[first_statement.lineno - 1]
    return "\n".join(lines)


def remove_file_references(source: str) -> str:
    """The source without its references to docs/ and extras/, which a student does not have."""
    sentence = r" docs/\w+\.md[^.\n]*\."
    source = re.sub(rf"(?m)^ *#{sentence}\n", "", source)  # a whole line
    source = re.sub(rf"(?:  #)?{sentence}", "", source)  # a trailing comment, or part of one
    return re.sub(r"extras/\w+\.py( RUN)?", "an upstream script", source)


# ---- The student's files ----


def read_text(relative_path: str) -> str:
    return (ROOT / relative_path).read_text(encoding="utf-8")


def read_project() -> dict:
    return tomllib.loads(read_text("pyproject.toml"))["project"]


def make_source(names: list[str]) -> str:
    source = remove_file_references(read_text("dqn.py"))
    for name in names:
        body = BLANK_BODY.format(name=name, test_prefix=BLANKS[name].test_prefix)
        source = replace_body(source, name, body)
        if name in ONE_STEP_NAMES:
            source = remove_n_step_paragraph(source, name)

    return insert_n_step_guard(source) if ONE_STEP_NAMES.intersection(names) else source


def make_tests() -> str:
    tests = read_text("test_dqn.py")
    tests = tests[: tests.index(TEST_CUTOFF)].rstrip() + "\n"
    return tests.replace("import csv\n", "")  # Only the removed tests use it.


def make_requirements() -> str:
    """The project's requirements and EXTRA_PACKAGES, at the versions in pyproject.toml."""
    groups = read_project()["optional-dependencies"].values()
    specifiers = {line.partition(">")[0]: line for group in groups for line in group}

    lines = read_text("requirements.txt").splitlines()
    lines += [specifiers.get(package, package) for package in EXTRA_PACKAGES]
    return "\n".join(lines) + "\n"


def make_handout(source: str, names: list[str]) -> str:
    """`source` is the student's dqn.py, whose line numbers the handout gives."""
    sections = [
        SECTION.format(
            number=number,
            name=name,
            line_number=get_todo_line_number(source, name),
            docstring=get_docstring(source, name),
            hint=textwrap.fill(BLANKS[name].hint, 100),
            test_prefix=BLANKS[name].test_prefix,
        )
        for number, name in enumerate(names, start=1)
    ]
    return Template(read_text("extras/assignment_handout.md")).substitute(
        python_version=read_project()["requires-python"].removeprefix(">="),
        sections="".join(sections),
        n_step_note=N_STEP_NOTE if ONE_STEP_NAMES.intersection(names) else "",
        double_dqn_line=get_todo_line_number(DOUBLE_DQN, "DoubleDQN.td_target"),
        double_dqn_docstring=get_docstring(DOUBLE_DQN, "DoubleDQN.td_target"),
    )


def make_files(names: list[str]) -> dict[str, str]:
    """The text of each file of the assignment, by file name."""
    source = make_source(names)
    files = {
        "README.md": make_handout(source, names),
        "requirements.txt": make_requirements(),
        "dqn.py": source,
        "test_dqn.py": make_tests(),
        "double_dqn.py": DOUBLE_DQN,
        "test_double_dqn.py": DOUBLE_DQN_TEST,
    }
    for file_name in EXPERIMENT_FILES:
        files[file_name] = read_text(f"extras/{file_name}")
    return files


# ---- The command line ----


def resolve_name(argument: str) -> str:
    """The class may be omitted: td_target is Agent.td_target."""
    for name in BLANKS:
        if argument.strip(" ,()").removeprefix("dqn.") in (name, name.rpartition(".")[2]):
            return name
    sys.exit(f"error: {argument} cannot be blanked; choose from {', '.join(BLANKS)}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", metavar="NAME", nargs="*", help=f"any of {', '.join(BLANKS)}")
    parser.add_argument("--out", required=True, type=Path, help="a new or empty directory")
    args = parser.parse_intermixed_args(argv)

    selected_names = {resolve_name(argument) for argument in args.names or DEFAULT_NAMES}
    files = make_files([name for name in BLANKS if name in selected_names])  # in dqn.py's order

    output_directory = args.out.expanduser()
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        if any(output_directory.iterdir()):
            sys.exit(f"error: --out {output_directory} is not empty: choose another")
        for file_name, text in files.items():
            (output_directory / file_name).write_text(text, encoding="utf-8")
    except OSError as error:
        sys.exit(f"error: --out {output_directory}: {error}")
    print(f"wrote {output_directory}; the handout is its README.md")


if __name__ == "__main__":
    main()
