"""The scenes that write and judge bin_path."""
