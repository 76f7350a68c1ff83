"""The recipes of the shipped networks by model name: from scratch, and from trained weights."""

from dataclasses import replace

from .recipe import Recipe
from .shipped_ctp import SHIPPED_CTP
from .shipped_gcn import SHIPPED_GCN

SHIPPED_RECIPES: dict[str, Recipe] = {"hourglass-gcn": SHIPPED_GCN, "ctp": SHIPPED_CTP}
FINE_TUNING_RECIPES: dict[str, Recipe] = {
    "hourglass-gcn": replace(SHIPPED_GCN, epochs=4, steps_per_epoch=200, learning_rate=5e-4),
    "ctp": replace(SHIPPED_CTP, epochs=4, steps_per_epoch=125, learning_rate=3e-4),
}
