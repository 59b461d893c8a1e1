"""Stands for MindSpeed, with the documented signatures."""
