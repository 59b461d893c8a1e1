from pathlib import Path

PLUGIN = Path(__file__).with_name("plugin.py")
# The text of a plug-in with one right operator, called Right.
RIGHT = PLUGIN.read_text().partition('@mc2.register("IllegalExample")')[0]
