"""The tool that the selection table's thresholds come from."""

from aiompi.bench import algorithms


def test_it_prints_a_time_for_each_algorithm_and_size(capsys):
    algorithms.main(["-k", "scan", "-n", "2", "--sizes", "8", "1K"])
    heading, *lines = (line.split() for line in capsys.readouterr().out.strip().splitlines())
    assert heading[-2:] == ["8", "1024"]
    assert [line[0] for line in lines] == ["pipeline", "recursive_doubling"]
    assert all(len(line) == 3 and float(line[1]) > 0 for line in lines)
