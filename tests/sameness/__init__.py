"""The sameness test: random programs must give the same bits under every configuration.

operations.py       The records that a program is made of.
program.py          Draws a program from a seed.
model.py            What each operation must give, in plain NumPy.
configurations.py   The list of ways to set up a cluster.
runner.py           Runs operations on real shards, under one configuration.
test_sameness.py    Compares the runner with the model, after every operation.

To add a configuration, add a line to `CONFIGURATIONS`. To add an operation, add its record to
operations.py, a method and a weight to `Author`, and a case to `Model.perform` and `Rank.perform`.
"""
