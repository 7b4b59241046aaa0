"""Adapt training frameworks to resumer's loop and state.

Start with `driver.py`, which lets a framework that has a loop of its own drive resumer's. `transformers.py` and
`lightning/` use it. Most other files teach resumer the loaders or the state of one library.
"""
