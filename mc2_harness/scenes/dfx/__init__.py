"""Does the kernel refuse an illegal case?"""
