import pytest
from estimate_files import write

from rillet.estimate.platforms import Platform


@pytest.fixture
def platform(tmp_path):
    return lambda content: Platform.load(write(tmp_path, content))


@pytest.fixture
def simulate(tmp_path, platform):
    return lambda timetable, machine: platform(machine).simulate(write(tmp_path, timetable))
