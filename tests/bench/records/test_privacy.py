import json
import re
import shlex
from pathlib import Path

import pytest
from helpers import record, write
from hypothesis import given
from hypothesis import strategies as st

from framecost.bench.host.user_code import describe
from framecost.bench.records.privacy import short_value
from framecost.commands.destination import describe_run


def plainly(text):
    return re.sub(r"[0-9a-f]{4}\.\.\.", "HASH", text)


@pytest.mark.parametrize(
    ("value", "short"),
    [
        ("hf:{cwd}/config", "hf:config"),
        ("root={cwd}", "root=."),
        ("{home}/a.py:f", "~/a.py:f"),
        ("{home}", "~"),
        ("/data/Jane Doe/clips/a.mp4", "HASH/a.mp4"),
        ("/data/Doe, Jane M./my clip.mp4", "HASH/my clip.mp4"),
        ("/data/Jane Doe", "HASH"),
        ("/data/a.mp4", "HASH/a.mp4"),
        ("tag=/home/alice", "tag=HASH"),
        ("/nfs/lab/home/alice.smith/", "HASH"),
        ("~alice/w.pt", "HASH/w.pt"),
        ("file:///home/alice/w.pt", "file:HASH/w.pt"),
        ("file://alices-laptop/home/alice/w.pt", "file:HASH/w.pt"),
        ("--set=w=/home/alice/a.pt,/home/bob", "--set=w=HASH/a.pt,HASH"),
        ('w=["/home/alice/a.pt", "/home/bob"]', 'w=["HASH/a.pt", "HASH"]'),
        ("/srv/Jane Doe/my.py:build=75.2", "HASH/my.py:build=75.2"),
        ("https://alice:secret@example.org/a/b", "https://example.org/a/b"),
        ("a/b/c", "a/b/c"),
        ("fraction=1/8", "fraction=1/8"),
    ],
)
def test_a_typed_path_is_shortened(monkeypatch, tmp_path, value, short):
    monkeypatch.chdir(tmp_path)
    assert plainly(short_value(value.format(cwd=tmp_path, home=Path.home()))) == short


@pytest.mark.parametrize(
    ("message", "short"),
    [
        ("cannot open '/data/ann/w.pt'", "cannot open 'HASH/w.pt'"),
        ("cannot open '/data/Ann O'Hara/w.pt': it's gone", "cannot open 'HASH/w.pt': it's gone"),
        ("No /data/Jane Doe/clips/a.mp4 here, nor in /home/bob.", "No HASH/a.mp4 here, nor in HASH"),
        ("/data/x/a.mp4 has 1/8 of it", "HASH/a.mp4 has 1/8 of it"),
        ("a/b/c, 1 / 8 https://x.org/a/b", "a/b/c, 1 / 8 https://x.org/a/b"),
    ],
)
def test_a_path_in_a_message_is_shortened(message, short):
    assert plainly(record(error=message).shareable().error) == short


def test_other_folders_get_other_names():
    assert short_value("/data/run1/w.pt") != short_value("/data/run2/w.pt")


@given(st.text("ab ,.'é-()&", max_size=8), st.sampled_from(["", "/clips", "/clips/a.mp4"]))
def test_no_folder_name_reaches_a_record(middle, rest):
    path = f"/data/Jane{middle}Doe{rest}"
    run = describe_run("video", "", ["framecost", "video", path, "--set", f"tag={path}"])
    stored = record(video=path, options={"tag": [path]}, notes=[f"{path} is damaged."], run=run).shareable()
    assert not re.search("Jane|Doe", stored.model_dump_json())
    assert stored.shareable() == stored


SECRET = "MADEUPx9Qa7Lk2Zp4Rw8Tn3Vb6"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("token", "MADEUPtoken123"),
        ("hfToken", "MADEUPtoken123"),
        ("db_password", "MADEUP 1, 2"),
        ("wandb_key", "MADEUP123"),
        ("token", "MADEUP1"),
        ("hf_token_read", "MADEUPtok12345"),
        ("hf_tokens", ["MADEUPtok12345"]),
        ("hf_tokens", "['MADEUPtok12345']"),
        ("password_db", "MADEUPpw"),
        ("db_pw", "MADEUPpw"),
        ("hook", "https://hooks.example.invalid/services/T0/B0/MADEUPhook"),
        ("source", "postgres://bob:MADEUP/x@host/db"),
        ("said", "Invalid token: MADEUPtoken123"),
        ("said", "login --password MADEUP1"),
        ("auth", {"user": "me", "secret": "MADEUP"}),
        ("headers", {"Authorization": "Bearer MADEUP123"}),
        ("source", "https://bucket.example.invalid/w.pt?X-Amz-Signature=MADEUPsig&Expires=1"),
        ("source", "s3://me:MADEUP@p@bucket/w.pt"),
        ("anything", "hf_MADEUP" + "a" * 28),
        ("anything", SECRET),
        ("config", "{'api_key': 'MADEUP', 'depth': 2}"),
    ],
)
def test_no_secret_is_stored_and_rows_stay_apart(name, value):
    def stored(value):
        typed = value if isinstance(value, str) else json.dumps(value)
        run = describe_run("sweep", "", ["framecost", "run", "--set", f"{name}={typed}", f"--set={name}={typed}"])
        error = f"my.py, line 3, `key = 'MADEUPline'`: OSError: no answer for {value}."
        return record(options={name: value}, default_options={name: value}, error=error).but(run=run).shareable()

    row = stored(value)
    assert "MADEUP" not in row.model_dump_json() and row.error.startswith("my.py, line 3: OSError: no answer for ")
    assert row.shareable() == row and row.source_line == "my.py, line 3: key = 'MADEUPline'"
    if "@" not in str(value):
        assert stored(json.loads(json.dumps(value).replace("MADEUP", "MADEUQ"))).options != row.options


@pytest.mark.parametrize(
    "options",
    [
        {"num_tokens": 196, "cls_token": True, "pool_token": "cls", "eos_token": "<|endoftext|>", "token": ""},
        {"token_mixer": "attention", "tokenizer": "bert-base-uncased", "feature_key": "pooler_output", "key_dim": 64},
        {"name": "InternVideo2Stage2Large224", "revision": "c5444d05cab7fa6d9f67a97f670afa002c0d1269"},
        {"class_token": "learnable", "feature_key": "Mixed_5c", "forward_pass": "two_stream", "token_ratio": "0.3333"},
        {"arch": "R2Plus1D18Kinetics400V1Weights", "pw": "conv", "source": "http://host:8080/a@b", "pw_groups": 4},
        {"prompt": "What happens? Is it a=b?", "source": "https://example.invalid/w.pt"},
    ],
)
def test_ordinary_options_stay_readable(options):
    words = [word for name, value in options.items() for word in ("--set", f"{name}={value}")]
    assert record(options=options).shareable().options == options
    assert describe_run("sweep", "", words).command == shlex.join(words)


def test_a_secret_of_the_environment_is_known_wherever_it_turns_up(monkeypatch):
    monkeypatch.setenv("MY_PASSWORD", "madeupword")
    row = record(default_options={"login": "madeupword"}, error="Refused madeupword.").shareable()
    assert "madeup" not in row.model_dump_json()


def test_a_line_of_source_reaches_the_terminal_and_no_file(cli):
    write({"my.py": "def build():\n    return dict(password='MADEUP')['region']\n"})
    done = cli("run", "my.py:build", "--counts-only", "--format", "latex", "--out", "out")
    files = b"".join(file.read_bytes() for file in Path("out").rglob("*.*"))
    assert "MADEUP" in done.err and b"MADEUP" not in files and b"my.py, line 2: KeyError" in files


def test_a_message_that_quotes_the_source_is_cut(tmp_path):
    write({tmp_path / "my.py": "hidden = unpublished(1.25)\n"})
    error = RuntimeError(f'It failed.\n  File "{tmp_path}/my.py", line 1\n    hidden = unpublished(1.25)')
    assert "unpublished" not in describe(error) and "It failed." in describe(error)
