"""What the archive leaves out."""

import json

import pytest

from mc2_harness.tools.doctor.archive import write_archive
from mc2_harness.tools.doctor.redaction import Redactor
from tests.doctor.outputs import archive_in

ESCAPED = 'hunter2\\q"密码'
ENVIRONMENT = {
    "MC2_DB_URL": "mysql://ci:s3cr%40t@db.invalid/results",
    "INNOCENT_NAME": 'hünter2-"quoted"',
    "DB_PASS": "pw42",
    "PIN_CODE": "48213",
    "DB_PASSWORD": ESCAPED,
    "HCCL_PIN": "123",
    "HCCL_BUFFSIZE": "2000000000",
    "PYTHONPATH": "https://ci:hunter2@host.invalid",
    "HOME": "/",
    "SHLVL": "1",
}


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("cannot open mysql://ci:s3cr%40t@db.invalid/results", "s3cr"),
        ("access denied with s3cr@t", "s3cr"),
        ('got hünter2-"quoted"', "nter2"),
        ("login pw42 failed", "pw42"),
        ("code 48213 failed", "48213"),
        (f"bad {ESCAPED!r}", "hunter2"),
        (f"bad {ESCAPED.encode()}", "hunter2"),
        (json.dumps(f"bad {ESCAPED!r}"), "hunter2"),
        ("--db postgresql://me:a/b@c:hunter2@host.invalid/x", "hunter2"),
        ("git+https://hunter2@host.invalid/x", "hunter2"),
        ("mysql://host.invalid/x?password=hunter2&ssl=1", "hunter2"),
        ("upload --api-key hunter2 --out x", "hunter2"),
        ("upload --access-token=hunter2", "hunter2"),
        ('    TOKEN = "two hunter2"', "hunter2"),
        ("{'client_secret': 'hunter2'}", "hunter2"),
        ("Authorization: Basic hunter2", "hunter2"),
        ("-----BEGIN RSA PRIVATE KEY-----\nabc\nhunter2\n-----END RSA PRIVATE KEY-----", "hunter2"),
    ],
)
def test_a_secret_is_taken_out_of_logs_and_records(tmp_path, text, secret):
    run = tmp_path / "doctor" / "step" / "runs" / "1"
    run.mkdir(parents=True)
    (tmp_path / "doctor" / "step.log").write_text(f"before\n{text}\nafter\n")
    (run / "results.jsonl").write_text(json.dumps({"notes": [text], "seconds": 1}) + '\n{"half a')
    write_archive(tmp_path / "doctor", Redactor(ENVIRONMENT))
    texts = archive_in(tmp_path)
    assert secret not in str(texts)
    assert texts["step.log"].startswith("before\n") and texts["step.log"].endswith("\nafter\n")
    assert json.loads(texts["step/runs/1/results.jsonl"])["seconds"] == 1


def test_ordinary_text_stays():
    text = 'File "/usr/lib/x.py", line 1: 64 tokens, a per-token scale, HCCL_BUFFSIZE=2000000000, tokens=8'
    assert Redactor(ENVIRONMENT).text(text) == text


def test_only_allowed_variables_and_known_text_files_go_in(tmp_path):
    folder = tmp_path / "doctor"
    for name in (
        "s/runs/1/cases/c/rank0.pt",
        "s/runs/1/cases/c/rank0.txt",
        "s/bin_path/c/x1.bin",
        "log/core",
    ):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("x")
    (folder / "s/runs/1/run.json").write_text(json.dumps({"environment": ENVIRONMENT}, indent=1))
    (folder / "s/runs/latest").symlink_to("1")
    (tmp_path / "private").write_text("x")
    (folder / "link.log").symlink_to(tmp_path / "private")
    (folder / "long.log").write_text("a line\n" * 100_000 + "the end\n")
    write_archive(folder, Redactor(ENVIRONMENT))
    texts = archive_in(tmp_path)
    assert texts.keys() == {"environment.txt", "long.log", "s/runs/1/cases/c/rank0.txt", "s/runs/1/run.json"}
    assert texts["environment.txt"] == "HCCL_BUFFSIZE=2000000000\nPYTHONPATH=https://***@host.invalid\n"
    recorded = json.loads(texts["s/runs/1/run.json"])["environment"]
    assert (recorded["HCCL_PIN"], recorded["HCCL_BUFFSIZE"]) == ("***", "2000000000")
    assert len(texts["long.log"]) < 300_000 and texts["long.log"].endswith("the end\n")
