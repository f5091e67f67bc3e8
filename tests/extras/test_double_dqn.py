import subprocess
import sys

import double_dqn
from helpers import make_flags, read_checkpoint

from test_dqn import make_table_agent, make_table_batch


def test_it_differs_from_dqn_only_where_the_networks_disagree():
    agent = make_table_agent([[5.0, 0.0], [5.0, 0.0], [0.0, 5.0]], [[2.0, 10.0]] * 3, gamma=0.5)
    batch = make_table_batch(3, rewards=[1.0] * 3, terminals=[0, 0, 1])
    assert agent.td_target(batch).tolist() == [6, 6, 1]
    assert double_dqn.DoubleDQN.td_target(agent, batch).tolist() == [2, 6, 1]


def test_it_runs_as_a_script_and_the_run_records_its_class():
    subprocess.run([sys.executable, double_dqn.__file__, *make_flags()], check=True)
    assert read_checkpoint()["config"]["agent"] == "DoubleDQN"
