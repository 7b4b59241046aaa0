"""Thin adapters from training frameworks to the training half."""
