"""One module per subcommand, named after it.

Its docstring is its help. It defines `add_arguments(parser)` and `run(args) -> int`, the exit status,
and imports what is heavy inside `run`, so that `--help` stays quick.
"""

# For `mc2-test --help`, which imports none of them.
BY_JOB = {
    "start": {
        "doctor": "check the install and the cards of a server",
        "init": "write the shipped workbooks into a folder",
        "ops": "list the operators, or the columns of one",
    },
    "get cases": {
        "generate": "write a workbook of legal cases",
        "import": "write workbooks from a profile, a model's config or ATK's cases",
        "check": "find mistakes in workbooks, without running them",
    },
    "debug a kernel": {
        "hunt": "run new cases until one fails",
        "shrink": "find the smallest case that still fails",
        "replay": "test the kernel on saved tensors",
        "explain": "explain the errors in CANN's logs",
    },
    "add an operator": {
        "conform": "check an operator's class, and run a few of its cases",
        "selftest": "put faults into a kernel, and count how many are found",
    },
    "run nightly tests": {
        "plan": "divide a suite among servers",
        "report": "merge runs into one HTML page or JUnit file",
        "upload": "store runs in a database",
        "history": "show how the stored cases have changed",
    },
    "tune speed": {
        "compare": "compare the times of two runs",
        "link": "measure the links between the ranks",
    },
}
