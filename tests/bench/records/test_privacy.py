import json
import re
import shlex
import subprocess
import urllib.error
from pathlib import Path

import pytest
import torch
from helpers import record, write
from hypothesis import given
from hypothesis import strategies as st

from framecost.bench.host.user_code import describe
from framecost.bench.records.measurements import Outcome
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
        ("service_token", "123e4567-e89b-12d3-a456-MADEUP174000"),
        ("api_key", "MADEUP"),
        ("hf_token_read", "MADEUPtok12345"),
        ("hf_tokens", ["MADEUPtok12345"]),
        ("hf_tokens", "['MADEUPtok12345']"),
        ("password_db", "MADEUPpw"),
        ("db_pw", "MADEUPpw12345"),
        ("hook", "https://hooks.example.invalid/services/T0/B0/MADEUPhook"),
        ("source", "postgres://bob:MADEUP/x@host/db"),
        ("said", "host=db;password=MADEUP1;port=1"),
        ("said", "login --password MADEUP1"),
        ("auth", {"user": "me", "secret": "MADEUP"}),
        ("headers", {"Authorization": "Bearer MADEUP123"}),
        ("source", "https://bucket.example.invalid/w.pt?X-Amz-Signature=MADEUPsig&Expires=1"),
        ("source", "s3://me:MADEUP@p@bucket/w.pt"),
        ("anything", "hf_MADEUP" + "a" * 28),
        ("service_key", SECRET),
        ("config", {"inner": {"passwords": ["MADEUPa", "MADEUPb"]}}),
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
    assert row.shareable() == row and "MADEUPline" in row.full_messages[0]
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
        {"tokens": "tubelets", "token_mixer": "PoolFormer", "token_grid": "8x14x14", "token": "cls", "secret_dim": 64},
        {"tokens": "patches,tubelets", "cls_token": "LearnedPerFrame", "key": "state_dict", "pw": "Conv1x1"},
        {"checkpoint": "k400f8s224e50v2b16lr3e4wd5", "prompt": "Say: «the secret: a key»", "auth": False},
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


def described(action):
    with pytest.raises(BaseException) as raised:
        action()
    return describe(raised.value)


def throw(error, *notes):
    for note in notes:
        error.add_note(note)
    raise error


@pytest.mark.parametrize(
    "action",
    [
        lambda: subprocess.run(["false", "-u", "me:MADEUP"], check=True),
        lambda: throw(urllib.error.HTTPError("u", 401, "MADEUP is refused", None, None)),
        lambda: {}["MADEUP"],
        lambda: int("MADEUP"),
        lambda: torch.device("MADEUP"),
        lambda: torch._assert(False, "MADEUP"),
        lambda: throw(SystemExit("MADEUP")),
        lambda: throw(type("Custom", (Exception,), {})("one» MADEUP\n«two» MADEUP" * 200)),
        lambda: throw(ValueError(), "MADEUP"),
        lambda: throw(RuntimeError("expected 5D input (got 2D input) MADEUP")),
    ],
)
def test_an_exceptions_text_is_shown_and_not_stored(action):
    cause = described(action)
    row = record().adding(Outcome(error=f"{cause} Advice.", notes=[cause], doubts={"counts": cause})).shareable()
    assert "MADEUP" not in row.model_dump_json() and "MADEUP" in row.full_messages[0]
    assert re.fullmatch(r"test_privacy.py, line \d+: \w+ \(.*\)\. Advice\.", row.error)
    assert row.shareable() == row


@pytest.mark.parametrize(
    ("action", "kept"),
    [
        (lambda: torch.zeros(7, 11) @ torch.zeros(13, 5), "7x11 and 13x5"),
        (lambda: torch.zeros(17) + torch.zeros(19), "(19)"),
        (lambda: torch.zeros(21).view(-1, 2, 4), "[-1, 2, 4]"),
        (lambda: torch.nn.Conv3d(3, 4, 1)(torch.zeros(1, 5, 2, 2, 2)), "[1, 5, 2, 2, 2]"),
        (lambda: torch.nn.Linear(3, 3)(torch.zeros(2, 3).half()), "Half"),
        (lambda: __import__("not_installed"), "not_installed"),
    ],
)
def test_a_message_about_shapes_or_a_missing_module_is_stored(action, kept):
    assert kept in record(error=described(action)).shareable().error


def test_a_secret_after_any_flag_is_hidden():
    command = describe_run("pytest", "", ["pytest", "--db-password", "MADEUP a", "--api-key=MADEUP", "--token", "cls"])
    assert "MADEUP" not in command.command and command.command.endswith("--token cls")


@pytest.mark.parametrize("kind", ["OSError", "framecost.InputError"])
def test_json_holds_no_secret(cli, kind):
    source = f"""import framecost, torch
def build(hf_token='', fails=False):
    if fails:
        raise {kind}('MADE' + 'UPcause')
    return torch.nn.ReLU()
"""
    write({"my.py": source})
    done = cli("run", "my.py:build", "--set", "fails=false,true", "--counts-only", "--json", "--out", "out")
    assert "MADEUPcause" in done.err and "MADEUP" not in done.out + Path("out/report.md").read_text()
    done = cli("count", "my.py:build", "--set", "hf_token=MADEUP", "--json")
    assert done.status == 0 and "MADEUP" not in done.out
