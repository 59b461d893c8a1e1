"""Turns profiles, models and ATK's files into rows of workbooks."""
