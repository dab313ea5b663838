"""Generators of tables whose true values are known.

>>> setting = SETTINGS["lending"]
>>> setting.draw(100, seed=1).columns
['x1', 'x2', 'x3', 'x4', 'group', 'outcome']
>>> round(setting.truth["prob_parity", "1"], 2)
0.29
"""

from evenhand.simulate._settings import HIRING, SETTINGS, Setting, payroll

__all__ = ["HIRING", "SETTINGS", "Setting", "payroll"]
