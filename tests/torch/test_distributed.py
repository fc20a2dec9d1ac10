import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from .helpers import Recommender, batch, close
from .ranks import train


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """One job runs every case, since starting torch in each rank takes longer than they do."""
    folder = tmp_path_factory.mktemp("ranks")
    launch = [sys.executable, "-m", "pserver", "launch", "--shards", "2", "--trainers", "2", "--"]
    subprocess.run(
        [*launch, sys.executable, "-m", "tests.torch.ranks", folder],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PSERVER_MODE": "sync"},
        check=True,
        timeout=240,
    )
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(2)]


@pytest.mark.parametrize("case", ["plain", "clipped"])
def test_two_ranks_equal_one_process_on_the_joined_batch(ranks, case):
    torch.manual_seed(0)
    model, norms = Recommender(), []
    tables = torch.optim.Adagrad([model.user.weight, model.item.weight], lr=0.05)

    def clip(limit):
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), limit) / limit)

    assert len(list(train(model, model, tables, batch, clip if case == "clipped" else None))) == 30
    assert all(norm > 1 for norm in norms)
    close(
        ranks[0][case],
        {"user": model.user.weight.data, "item": model.item.weight.data, "head": model.head.state_dict()},
    )
    close(ranks[1][case], ranks[0][case], tolerance=0)


def test_a_rank_with_no_remote_row_takes_part_and_counts_in_the_mean(ranks):
    assert [rank["idle_rank"] for rank in ranks] == [([0, -3, 0, 0], 2, 3)] * 2


def test_the_norm_is_that_of_the_sum_for_a_table_that_sums(ranks):
    assert [rank["summed_norm"] for rank in ranks] == pytest.approx([5, 5])


def test_an_overflow_on_one_rank_skips_the_step_on_all(ranks):
    assert [rank["scaler"] for rank in ranks] == [([-1, 0, -1, 0], 3, 8), ([-1, 0, -1, 0], 3, 4)]
    assert [rank["sharded scaler"] for rank in ranks] == [([-1, 0, -1, 0], 3, 4)] * 2


def test_a_rank_that_refuses_its_own_gradient_tells_the_others(ranks):
    for message, changed in (rank["bad_gradient"] for rank in ranks):
        assert "not finite" in message and not changed


def test_ranks_that_start_from_different_weights_get_those_of_rank_0(ranks):
    assert [rank["own_seeds"][:, 0].tolist() for rank in ranks] == [[1] * 4] * 2
