"""Is the kernel's result right?"""
