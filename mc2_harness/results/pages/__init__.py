"""The HTML pages. Python decides every word and figure, and the scripts only filter and draw them."""
