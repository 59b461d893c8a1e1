"""Makes a failing case as small as it can be, and writes a bug report that stands alone."""
