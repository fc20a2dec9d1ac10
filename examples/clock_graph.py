"""Prints a small knowledge graph for `pserver train kge`: the quarter hours of a day, and how far apart they are.

python examples/clock_graph.py > clock.tsv
"""

DAY = 24 * 60


def clock(minutes: int) -> str:
    return f"{minutes % DAY // 60:02}:{minutes % 60:02}"


if __name__ == "__main__":
    for time in range(0, DAY, 15):
        for gap in (15, 30, 45, 60, 90, 120):
            print(clock(time), f"plus_{gap}_minutes", clock(time + gap), sep="\t")
            print(clock(time), f"minus_{gap}_minutes", clock(time - gap), sep="\t")
