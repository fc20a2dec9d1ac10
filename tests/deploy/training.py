"""The run that the Compose tests disturb."""

import re

from .compose_project import TRAINERS
from .one_process import last_line

STEPS = 300


def start_training(project, **settings):
    project.configure(**{"steps": STEPS, **settings})
    project.pace.reset()
    project.start(*TRAINERS)


def assert_same_bits_without_restarts(project):
    assert project.last_lines() == [last_line(STEPS)] * 2
    assert [project.inspect(trainer)["RestartCount"] for trainer in TRAINERS] == [0, 0]
    paths = [set(re.search("paths: (.*)", project.logs(trainer))[1].split()) for trainer in TRAINERS]
    assert paths == [{"direct"}, {"grpc"}]
