"""What the harness costs beside the kernel, against baselines that share only the kernel with it."""
