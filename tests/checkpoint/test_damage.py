"""A resume gives the right numbers or an error, whatever has happened to the files."""

import copy
import errno
import itertools
import os
import random
import re
import shutil
import threading
import time

import numpy as np
import pytest
from checkpoint.folders import advance, body_of, flip, forge, generations, is_at, state_at, steps_in
from checkpoint.threads import error_on_ranks, on_ranks, resume, save

from hirsel.checkpoint import Checkpointer, Mismatch, NewerFormat, NoUsableCheckpoint, RankLost, load
from hirsel.checkpoint.errors import Damaged
from hirsel.checkpoint.format.manifest import decode_manifest, unseal
from hirsel.checkpoint.inspection import Folders
from hirsel.checkpoint.storage import sources
from hirsel.checkpoint.storage.disks import grouped, hops

FURTHER = "hirsel.checkpoint.storage.served.further_sources"
SHARD = "rank-00000.safetensors"


def save_steps(paths, steps=(1, 2), **options):
    """With a rank for each path."""

    def run(comm):
        state = state_at(0, comm.rank, comm.size)
        with Checkpointer(state, paths[comm.rank], comm=comm, **options) as checkpoints:
            for step in steps:
                advance(state, step, comm.rank, comm.size)
                checkpoints.save(step)

    on_ranks(len(paths), run)


def resume_on(paths):
    def run(comm):
        state = state_at(0, comm.rank, comm.size)
        try:
            resumed = resume(state, paths[comm.rank], comm)
        except NoUsableCheckpoint:
            assert is_at(state, 0, comm.rank, comm.size)
            raise
        assert is_at(state, resumed.step, comm.rank, comm.size)
        return resumed

    results = on_ranks(len(paths), run)
    assert len({(each.step, each.skipped, each.repaired) for each in results}) == 1
    return results[0]


def replace_by_link(file):
    file.rename(outside := file.parents[2] / "outside")
    file.symlink_to(outside)


def replace_by_pipe(file):
    file.unlink()
    os.mkfifo(file)


HARMS = {
    "flip": (flip, "checksum|malformed"),
    "cut": (lambda file: os.truncate(file, file.stat().st_size // 2), "cut short|malformed"),
    "empty": (lambda file: os.truncate(file, 0), "cut short|empty"),
    "lengthen": (lambda file: os.truncate(file, file.stat().st_size + 1), "too long|malformed"),
    "delete": (lambda file: file.unlink(), "is missing"),
    "older": (
        lambda file: shutil.copy(generations(file.parents[1])[0] / file.name, file),
        "checksum|bytes of",
    ),
    "link": (replace_by_link, "is a link"),
    "pipe": (replace_by_pipe, "is a link"),
}


@pytest.mark.parametrize("name", ["manifest.json", "rank-00001.safetensors"])
@pytest.mark.parametrize("harm", HARMS)
def test_all_ranks_fall_back_together_and_say_why(path, caplog, harm, name):
    save_steps([path] * 3)
    HARMS[harm][0](generations(path)[-1] / name)

    resumed = resume_on([path] * 3)

    assert resumed.step == 1
    assert re.match(rf"step 2 \(.*\) is damaged: .*({HARMS[harm][1]})", resumed.skipped[0])
    assert resumed.skipped[0] in caplog.text


@pytest.mark.parametrize("harm", ["flip", "delete"])
@pytest.mark.parametrize("name", ["manifest.json", SHARD])
def test_with_none_usable_it_raises_and_deletes_nothing(path, name, harm):
    save_steps([path] * 2)
    for generation in generations(path):
        HARMS[harm][0](generation / name)

    with pytest.raises(NoUsableCheckpoint, match=r"(?s)step 2 .* is damaged.*step 1 .* is damaged"):
        resume_on([path] * 2)
    assert len(generations(path)) == 2


@pytest.mark.parametrize("seed", range(40))
def test_a_checkpoint_is_used_exactly_when_a_good_copy_of_every_part_is_left(tmp_path, seed):
    chance = random.Random(seed)
    disks = [tmp_path / f"disk{index}" for index in range(chance.randint(1, 4))]
    before = disks + chance.choices(disks, k=chance.randint(0, 2))
    save_steps(before, steps=(1, 2, 3))
    if len(disks) > 1 and chance.random() < 0.5:
        disks.remove(chance.choice(disks))
    files = sorted((file for disk in disks for file in disk.glob("0*/*")), key=lambda f: f.parts[-3:])
    weights = [int(file.parent.name[:6]) ** 2 for file in files]
    harmed = sorted(set(chance.choices(files, weights, k=chance.randint(0, 2 * len(before) + 1))))
    for file in harmed:
        # The last block of a shard holds its record, which every rank asks for here.
        harm = chance.choice(["flip", "cut", "delete"])
        flip(file, -2 if "rank" in file.name else None) if harm == "flip" else HARMS[harm][0](file)

    def is_whole(step):
        left = {
            f.name.partition(".")[0] for f in files if f not in harmed and f"-step-{step}-" in f.parent.name
        }
        return len(left) == 1 + len(before)

    after = disks + chance.choices([*disks, tmp_path / "new"], k=chance.randint(0, 2))
    chance.shuffle(after)
    if expected := max(filter(is_whole, (1, 2, 3)), default=None):
        assert resume_on(after).step == expected
    else:
        with pytest.raises(NoUsableCheckpoint):
            resume_on(after)


def test_two_damaged_copies_make_a_good_one(tmp_path, caplog):
    disks = [tmp_path / "a", tmp_path / "b"]
    save_steps(disks)
    flip(generations(disks[0])[-1] / SHARD, 100_000)
    flip(generations(disks[1])[-1] / "rank-00000.copy1.safetensors", 200_000)
    flip(generations(disks[0])[-1] / "manifest.json")

    resumed = resume_on(disks)

    assert (resumed.step, len(resumed.repaired)) == (2, 3)
    assert re.search(rf"{SHARD} in .* fails its checksum .*; a good copy was used", caplog.text)


def test_three_copies_survive_two_lost_disks(tmp_path):
    disks = [tmp_path / name for name in "abcd"]
    save_steps(disks, copies=3)

    assert [resume_on(list(left)).step for left in itertools.combinations(disks, 2)] == [2] * 6


@pytest.mark.parametrize("seed", range(3))
def test_every_shard_is_copied_to_other_disks_whatever_their_sizes(seed):
    chance = random.Random(seed)
    for _ in range(100):
        homes = chance.choices(range(5), k=chance.randint(1, 12))
        disks, copies = grouped([homes.index(home) for home in homes]), chance.randint(1, 4)
        plans = [hops(disks, copies, rank) for rank in range(len(homes))]
        sent = {
            (rank, hop.to, hop.copy) for rank, plan in enumerate(plans) for hop in plan if hop.to is not None
        }
        got = {
            (hop.source, rank, hop.copy)
            for rank, p in enumerate(plans)
            for hop in p
            if hop.source is not None
        }
        assert sent == got
        for rank, home in enumerate(homes):
            holders = {home} | {homes[to] for source, to, _ in sent if source == rank}
            assert len(holders) == min(copies, len(disks))


def test_a_damaged_checkpoint_takes_no_place_among_those_kept(path):
    save_steps([path], steps=(1, 2), keep=2)
    flip(generations(path)[-1] / SHARD)

    with Checkpointer(state_at(0), path, keep=2) as checkpoints:
        checkpoints.maybe_resume()
        checkpoints.save(3)
        checkpoints.wait()
        assert steps_in(path) == [1, 2, 3]
        checkpoints.save(4)
    assert steps_in(path) == [3, 4]


def test_a_checkpoint_behind_a_link_is_neither_followed_nor_ignored(path, tmp_path):
    save_steps([path], steps=[1])
    (generation := generations(path)[0]).rename(tmp_path / "elsewhere")
    generation.symlink_to(tmp_path / "elsewhere")

    with pytest.raises(NoUsableCheckpoint, match="is a link"):
        resume_on([path])
    save_steps([path], steps=[2], keep=1)
    assert (tmp_path / "elsewhere" / SHARD).exists()


class Unreachable:
    name = "node gpu-3"

    def files(self):
        raise OSError(errno.EHOSTUNREACH, "its agent does not answer")

    def remove(self, generation):
        self.files()


def test_further_sources_serve_a_run_on_entirely_new_disks(tmp_path, monkeypatch):
    old, new = [tmp_path / name for name in "abc"], [tmp_path / name for name in "xy"]
    save_steps(old)
    served = [sources.Folder(str(old[0])), Unreachable(), sources.Folder(str(old[2]))]
    monkeypatch.setattr(FURTHER, lambda *_: served)

    resumed = resume_on(new)
    assert (resumed.step, resumed.skipped) == (
        2,
        ("node gpu-3 cannot be reached: its agent does not answer",),
    )

    save_steps(new, steps=[3], keep=2)
    assert [steps_in(disk) for disk in (*old, *new)] == [[2], [1, 2], [2], [3], [3]]


def test_a_source_that_cannot_be_reached_keeps_a_run_from_starting_afresh(path, monkeypatch):
    monkeypatch.setattr(FURTHER, lambda *_: [Unreachable()])

    assert "node gpu-3 cannot be reached" in error_on_ranks(
        2, NoUsableCheckpoint, lambda c: resume({}, path, c)
    )


def test_a_lone_rank_gives_up_on_a_stalled_read(path, monkeypatch):
    save_steps([path])
    released = threading.Event()
    monkeypatch.setattr(sources.Folder, "read", lambda *_: released.wait())

    with pytest.raises(RankLost, match=r"reading the manifest of .* has been stalled for 1s"):
        load({}, path, timeout=1)
    released.set()


def test_a_newer_format_is_refused_and_is_no_reason_to_fall_back(path):
    save_steps([path] * 2)
    forge(generations(path)[-1], {"anything": "else"}, version=2)

    assert "format version 2" in error_on_ranks(2, NewerFormat, lambda comm: resume({}, path, comm))


def test_no_flipped_bit_or_cut_in_a_manifest_goes_unseen(path):
    save({"a": np.ones(2)}, path)
    data = (generations(path)[0] / "manifest.json").read_bytes().rstrip()
    decode_manifest(unseal(data))

    for offset in range(len(data)):
        flipped = (data[:offset] + bytes([data[offset] ^ 1 << bit]) + data[offset + 1 :] for bit in range(8))
        for damaged in (data[:offset], *flipped):
            with pytest.raises(Damaged):
                unseal(damaged)


def _huge_shard(body):
    body["shards"][0].update(size=2**40, record=2**40 - 1, block=2**24, checksums=["0"] * 2**16)


def _shared_bytes(body):
    body["arrays"] |= {f"again{number}": body["arrays"]["weights"] for number in range(1000)}


ABSURDITIES = {
    "absurd size for 'weights'": lambda body: body["arrays"]["weights"].update(shape=[2**40, 2**40]),
    "cover only": lambda body: body["arrays"]["weights"].update(shape=[2**40]),
    "without their checksums": lambda body: body["shards"][0].update(size=2**49),
    "is cut short": _huge_shard,
    "than its shard holds": _shared_bytes,
    "unknown type": lambda body: body["arrays"]["weights"].update(dtype="numpy:'|O'"),
    "the unknown type": lambda body: body["arrays"]["weights"].update(dtype="numpy:exit(1)"),
    "the tag 'pickle' is unknown": lambda body: body["tree"]["dict"].update(plain={"pickle": "os.system"}),
    "is not listed": lambda body: body["tree"]["dict"].update(weights={"array": "../../../outside"}),
    "malformed": lambda body: "[" * 100_000 + "]" * 100_000,
}


@pytest.mark.parametrize("words", ABSURDITIES)
def test_an_absurd_manifest_is_refused_quickly(path, words):
    save_steps([path], steps=[1])
    body = body_of(generation := generations(path)[0])
    forge(generation, ABSURDITIES[words](body) or body)
    began = time.process_time()

    with pytest.raises(NoUsableCheckpoint, match=words):
        resume_on([path])
    assert time.process_time() - began < 2


def test_a_manifest_of_an_absurd_length_is_not_read(path):
    save_steps([path], steps=[1])
    os.truncate(generations(path)[0] / "manifest.json", 2**40)

    with pytest.raises(NoUsableCheckpoint, match="absurd size, 1 TiB; the limit is 1 GiB"):
        resume_on([path])


def _spots(node):
    for key in range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ():
        yield node, key
        yield from _spots(node[key])


@pytest.mark.parametrize("seed", range(4))
def test_a_fuzzed_manifest_with_a_right_checksum_raises_nothing_but_a_clear_error(path, seed):
    rich = {"rich": [(1, 2), {1: b"x"}, {2.5}, np.float32(1), float("inf"), np.ma.ones(2), range(3), 2**70]}
    on_ranks(2, lambda comm: save(state_at(1, comm.rank, 2) | rich, path, 1, comm))
    original, chance, seen = body_of(generation := generations(path)[0]), random.Random(seed), set()
    oddities = [
        None,
        True,
        -1,
        0,
        1,
        3,
        4096,
        2**31,
        2**64,
        0.5,
        "",
        "../x",
        "bfloat16",
        "numpy:'V3'",
        [],
        {},
        [[]],
    ]
    for _ in range(300):
        spots = list(_spots(body := copy.deepcopy(original)))
        (node, key), (other, other_key) = chance.choice(spots), chance.choice(spots)
        node[key] = copy.deepcopy(chance.choice([other[other_key], chance.choice(oddities)]))
        if chance.random() < 0.2:
            del node[key]
        forge(generation, body)
        folders = Folders([str(path)])
        seen.add(folders.summarize(folders.found[0]).state)
        state = state_at(0) | {"rich": None}
        try:
            load(state, path, comm=False)
            seen.add("loaded")
        except (NoUsableCheckpoint, Mismatch) as error:
            assert is_at(state, 0)
            seen.add(type(error))
    assert seen == {"committed", "damaged", "loaded", NoUsableCheckpoint, Mismatch}
