"""The planner, which says how many nodes of each role the load needs. Pure code, which the simulator runs too."""

from controller.elasticity._planner import PLAN_EVERY_S, STARTUP_S, Decision, Planner, View
from controller.elasticity._sizing import Shape

__all__ = ["PLAN_EVERY_S", "STARTUP_S", "Decision", "Planner", "Shape", "View"]
