"""A real API server accepts the manifests."""

import shutil
from pathlib import Path

import pytest

from .services import kustomize

DEPLOY = Path(__file__).parents[2] / "deploy"
KUSTOMIZATIONS = ["kubernetes"]


def render(folder, tmp_path):
    # All of deploy/ is copied, since an overlay names its base by a relative path.
    copy = shutil.copytree(DEPLOY, tmp_path / "deploy", ignore=shutil.ignore_patterns("token"))
    for kustomization in copy.rglob("kustomization.yaml"):
        kustomization.with_name("token").write_text("0123456789abcdef" * 4 + "\n")
    return kustomize(copy / folder)


@pytest.mark.parametrize("folder", KUSTOMIZATIONS)
def test_the_manifests_pass_strict_validation(api_server, folder, tmp_path):
    manifests = render(folder, tmp_path)
    applied = api_server.apply(manifests, api_server.new_namespace())
    assert len(applied) == manifests.count("\nkind: ") > 0


def test_a_misspelt_field_is_refused(api_server, tmp_path):
    manifests = render("kubernetes", tmp_path).replace("  serviceName:", "  serviceNam:")
    with pytest.raises(RuntimeError, match=r"unknown field.*serviceNam"):
        api_server.apply(manifests, api_server.new_namespace())
