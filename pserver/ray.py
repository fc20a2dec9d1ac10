"""Shards as Ray actors. docs/deployment.md describes them."""

from .launch.ray_cluster import RayCluster

__all__ = ["RayCluster"]
