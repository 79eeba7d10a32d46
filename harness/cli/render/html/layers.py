"""A layered drawing of a graph, after Sugiyama: an edge takes a place in each layer it crosses."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from graphlib import TopologicalSorter
from statistics import fmean

Place = tuple[float, int]
"""Across, from 0 to 1, and the layer."""


def lay_out(cites: Mapping[str, Sequence[str]]) -> tuple[dict[str, Place], list[list[Place]]]:
    """The places of the nodes, and the route of each edge that no two others imply."""
    cites = {node: [x for x in dict.fromkeys(cited) if x in cites] for node, cited in cites.items()}
    depths: dict[str, int] = {}
    layers: dict[int, dict[str, list[str]]] = defaultdict(dict)  # each node with those just above
    routes = []
    for node in TopologicalSorter(cites).static_order():
        depth = depths[node] = 1 + max((depths[one] for one in cites[node]), default=-1)
        layers[depth][node] = []
        implied = {one for cited in cites[node] for one in cites[cited]}
        for source in (one for one in cites[node] if one not in implied):
            route = [source]
            for crossed in range(depths[source] + 1, depth):
                layers[crossed][passing := f"{source} {node} {crossed}"] = [route[-1]]
                route.append(passing)
            layers[depth][node].append(route[-1])
            routes.append([*route, node])
    places: dict[str, Place] = {}
    for depth, layer in sorted(layers.items()):
        middles = {node: fmean([places[x][0] for x in layer[node]] or [0]) for node in layer}
        for index, node in enumerate(sorted(layer, key=middles.__getitem__)):
            places[node] = (index + 0.5) / len(layer), depth
    return places, [[places[node] for node in route] for route in routes]
