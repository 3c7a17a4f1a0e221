"""The SAF reader against the writer, the format itself, and damaged files."""

import gzip
import struct
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blockem_jax import sfs
from blockem_jax.sfs import reading
from tests.saf_support import log_likelihoods, write

SUFFIXES = (".saf.idx", ".saf.pos.gz", ".saf.gz")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("saf")


@pytest.fixture(autouse=True, scope="module")
def _short_slabs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "_SLAB_BYTES", (1000, 3000))
        yield


def test_the_writer_follows_the_published_layout(tmp_path):
    sfs.write_saf(tmp_path / "a", [("c", [4, 9], [[-np.inf, 0, -1], [0, -np.inf, -np.inf]])])
    index, positions, records = ((tmp_path / f"a{suffix}").read_bytes() for suffix in SUFFIXES)
    magic = b"safv4\0\0\0"
    assert gzip.decompress(positions) == magic + struct.pack("<2i", 4, 9)
    assert gzip.decompress(records) == magic + struct.pack("<2i2f2if", 1, 2, 0, -1, 0, 1, 0)
    assert index == magic + struct.pack("<2Qc4Q", 2, 1, b"c", 2, 3, 36 << 16, 36 << 16)
    assert records.endswith(bytes.fromhex("1f8b08040000000000ff0600424302001b0003" + "00" * 9))


@given(
    seed=st.integers(0, 2**31), versions=st.lists(st.sampled_from([3, 4]), min_size=1, max_size=3)
)
def test_shared_sites_come_back_whatever_the_versions_and_contig_order(folder, seed, versions):
    rng, written = np.random.default_rng(seed), []
    for number, version in enumerate(versions):
        n_bins, runs = rng.integers(2, 30), []
        for name in rng.permutation(["1", "10", "Ö", f"only{number}"]):
            positions = np.flatnonzero(rng.random(rng.integers(300, 900)) < rng.choice([0.3, 1]))
            shift = np.float32(rng.choice([0, -300, 200]))
            runs.append(
                (str(name), positions, log_likelihoods(len(positions), n_bins, rng) + shift)
            )
        sfs.write_saf(folder / str(number), runs, version)
        written.append(
            {(c, p): row for c, ps, logs in runs for p, row in zip(ps, logs, strict=True)}
        )
    shared = [site for site in written[0] if all(site in own for own in written)]
    paths = [f"{folder}/{number}{rng.choice(SUFFIXES)}" for number in range(len(versions))]
    sites = sfs.read_saf(*paths)
    assert [
        (sites.contigs[c], p) for c, p in zip(sites.contig, sites.position, strict=True)
    ] == shared
    logs = [np.float64([own[site] for site in shared]) for own in written]
    np.testing.assert_allclose(sites.offset, sum(own.max(1) for own in logs))
    for table, own in zip(sites.likelihoods, logs, strict=True):
        np.testing.assert_allclose(table, np.exp(own - own.max(1, keepdims=True)), rtol=1e-5)

    stream = sfs.read_saf(*paths, stream=True)
    for _ in range(2):
        seen = jax.tree.map(
            lambda *a: np.concatenate(a), *(c.data for c in stream.chunks(shuffled=True))
        )
        jax.tree.map(np.testing.assert_array_equal, seen[np.argsort(seen.number)], sites)
    assert np.any(np.diff(seen.number) < 0)


@settings(max_examples=400)
@given(
    version=st.sampled_from([3, 4]),
    suffix=st.sampled_from(SUFFIXES),
    place=st.floats(0, 1, exclude_max=True),
    flip=st.integers(0, 255),
)
def test_damaged_files_give_the_right_data_or_an_error_that_names_them(
    folder, version, suffix, place, flip
):
    whole = sfs.read_saf(write(folder / "whole", log_likelihoods(60, 5), version))
    path = Path(f"{folder}/whole{suffix}")
    content = bytearray(path.read_bytes())
    at = int(place * len(content))
    content[at] ^= flip
    path.write_bytes(content if flip else content[:at])
    try:
        sites = sfs.read_saf(path)
    except ValueError as error:
        message = str(error)
    else:
        message = "whole.saf"
        # The index has no checksum, so a banded file can be made to claim more bins, all empty.
        np.testing.assert_array_equal(sites.likelihoods[0][:, :5], whole.likelihoods[0])
        np.testing.assert_array_equal(sites.position, whole.position)
        assert not sites.likelihoods[0][:, 5:].any()
    assert "whole.saf" in message


@pytest.mark.parametrize("version", [3, 4])
@pytest.mark.parametrize("value", [-np.inf, np.nan, np.inf])
def test_a_site_with_no_finite_likelihood_is_named(tmp_path, version, value):
    logs = log_likelihoods(30, 4)
    logs[13] = value
    with pytest.raises(ValueError, match=r"a\.saf\.gz has no finite likelihood.*chr2:7"):
        sfs.read_saf(write(tmp_path / "a", logs, version))


def test_missing_mismatched_and_disjoint_files_are_named(tmp_path):
    a = write(tmp_path / "a", log_likelihoods(30, 4))
    b = write(tmp_path / "b", log_likelihoods(30, 4, 1), contigs=["1", "2", "3"])
    with pytest.raises(ValueError, match=r"a\.saf\.idx and .*b\.saf\.idx: they have no contig"):
        sfs.read_saf(a, b)
    write(tmp_path / "c", log_likelihoods(33, 4))
    (tmp_path / "c.saf.gz").replace(tmp_path / "a.saf.gz")
    with pytest.raises(ValueError, match=r"a\.saf\.gz does not match"):
        sfs.read_saf(a)
    with pytest.raises(FileNotFoundError, match=r"c\.saf\.gz does not exist"):
        sfs.read_saf(tmp_path / "c.saf.idx")


def places(sites):
    return [(sites.contigs[c], p + 1) for c, p in zip(sites.contig, sites.position, strict=True)]


@given(seed=st.integers(0, 2**31), stream=st.booleans())
def test_a_region_a_sites_file_and_a_limit_keep_just_their_sites(folder, seed, stream):
    rng, names = np.random.default_rng(seed), ["a", "HLA:1", "c"]
    paths = [
        write(folder / f"part{n}", log_likelihoods(900 + 90 * n, 9, n), 3 + n, names)
        for n in (0, 1)
    ]
    whole, (first, last) = sfs.read_saf(*paths), np.sort(rng.integers(1, 590, 2)) + np.array([0, 9])
    singles = {(names[c], p) for c, p in rng.integers(1, [3, 600], (300, 2))}
    lines = [f"{name}\t{position}\tA\tC" for name, position in singles] + [f"HLA:1 {first} {last}"]
    (folder / "listed").write_text("\ufeff# kept\r\n" + "\r\n".join(lines) + "\r\n\r\n")
    within = np.array([c == "HLA:1" and first <= p <= last for c, p in places(whole)])
    listed = np.array([own in singles for own in places(whole)]) | within
    for options, kept in [
        ({"region": f"HLA:1:{first}-{last}"}, within),
        ({"region": "HLA:1"}, whole.contig == 1),
        ({"region": f"c:{first}-"}, (whole.contig == 2) & (whole.position >= first - 1)),
        ({"sites_file": folder / "listed"}, listed),
        ({"sites_file": folder / "listed", "max_sites": 40}, listed & (np.cumsum(listed) <= 40)),
    ]:
        sites = sfs.read_saf(*paths, stream=stream, **options)
        if stream:
            sites = jax.tree.map(lambda *a: np.concatenate(a), *(c.data for c in sites.chunks()))
        assert places(sites) == places(whole[kept])
        jax.tree.map(np.testing.assert_array_equal, sites.likelihoods, whole[kept].likelihoods)


def test_a_region_inflates_no_other_contig(tmp_path):
    path = write(tmp_path / "a", log_likelihoods(900, 9))
    wanted, records = sfs.read_saf(path)[600:], tmp_path / "a.saf.gz"
    content = bytearray(records.read_bytes())
    content[100] ^= 255
    records.write_bytes(content)
    found = sfs.read_saf(path, region="chr3")
    np.testing.assert_array_equal(found.likelihoods, wanted.likelihoods)
    with pytest.raises(ValueError, match="damaged"):
        sfs.read_saf(path)


def test_a_bad_sites_file_is_named_by_its_line(tmp_path):
    path = write(tmp_path / "a", log_likelihoods(30, 4))
    for name, text, cause in [
        ("s", "chr1 3\nchr1 0\n", "Line 2"),
        ("s", "chr1_3\n", "Line 1"),
        ("s", "1 3\n", "None of the chosen"),
        ("s.bed", "chr1 2 3\n", "BED"),
    ]:
        (tmp_path / name).write_text(text)
        with pytest.raises(ValueError, match=cause):
            sfs.read_saf(path, sites_file=tmp_path / name)


def test_a_repeated_position_is_kept_and_matched_in_order(tmp_path):
    logs, twice = log_likelihoods(2000, 4), np.arange(2000) // 2
    sfs.write_saf(tmp_path / "a", [("c", twice, logs)])
    sfs.write_saf(tmp_path / "b", [("c", np.r_[0, np.arange(1000)], logs[:1001])])
    np.testing.assert_array_equal(sfs.read_saf(tmp_path / "a").position, twice)
    both = sfs.read_saf(tmp_path / "a", tmp_path / "b")
    np.testing.assert_allclose(both.likelihoods[0], np.exp(logs[np.r_[0, 1, 2:2000:2]]), 1e-6)
