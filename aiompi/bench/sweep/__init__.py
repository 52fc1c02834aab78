"""``python -m aiompi.bench --sweep``: every call that communicates, and whole programs.

`loops` writes the timed loop of a call. `cells` crosses the public calls with sizes, variations and
set-ups, and chooses among them. `driver` measures the cells, and `results` reports them. The ranks
run `aiompi.bench.workloads.generated`, which makes each loop's data and checks it.
"""
