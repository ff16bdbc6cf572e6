"""Reading traces as people save them."""

import pytest

from hirsel.model.errors import BadRequest
from hirsel.model.jobs.spec import GpuRequest, ResourceRequest
from hirsel.model.units import GIB
from hirsel.simulation.trace import TraceJob, read_jobs, read_nodes

HEADER = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time,scheduled_time\n"
JOBS = HEADER + "é,4000,1024,1,250,T4|A10,0,100,10\nb,500,0,0,0,,5,20,\n"


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (path := tmp_path / "trace.csv").write_bytes(text.encode(encoding))
        return str(path)

    return save


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (JOBS, "utf-8"),
        (JOBS.replace("\n", "\r\n"), "utf-8-sig"),
        (JOBS.replace(",", "\t"), "utf-16"),
        ("sep=;\n" + JOBS.replace(",", ";"), "utf-8"),
        (JOBS.replace(HEADER, HEADER.upper().replace("_", " ")), "utf-8"),
        ("Last week\n\n" + JOBS.replace("\n", "\n\n,,,\n"), "utf-8"),
        (JOBS.replace(",", ", ").replace("4000", '"4000.0"'), "utf-8"),
    ],
)
def test_every_way_of_saving_reads_the_same(saved, text, encoding):
    share = ResourceRequest(
        gpu=GpuRequest(millionths=250_000), models=("A10", "T4"), millicpus=4000, memory_bytes=GIB
    )

    assert read_jobs(saved(text, encoding), timed=True) == [
        TraceJob("é", share, 0, 90),
        TraceJob("b", ResourceRequest(millicpus=500), 5, 15),
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("c,lots,1,1,1000,,0,1,", "row 5, column cpu_milli: 'lots' is not a number"),
        ("c,-1,1,1,1000,,0,1,", "row 5, column cpu_milli: '-1' is not a number of 0 or more"),
        ("c,12.000,1,1,1000,,0,1,", "row 5, column cpu_milli: '12.000' can be read in two ways"),
        ("c,1,,1,1000,,0,1,", "row 5, column memory_mib: it is empty"),
        ("c,1,1,0.5,1000,,0,1,", "row 5, column num_gpu: '0.5' is not a whole number"),
        ("c,1,1,1,1001,,0,1,", "row 5, column gpu_milli: '1001' is above the limit of 1,000"),
        ("c,1,1,1,0,,0,1,", "row 5, column gpu_milli: it is 0"),
        ("c,1,1,0,500,,0,1,", "row 5, column num_gpu: it is 0"),
        ("c,1,1,1,1000,,9,1,", "row 5, column deletion_time: it is before creation_time"),
        ("Total,4500,1024,1,250,,5,120,10", "row 5, column name: this looks like a row of totals"),
        ('c,1,1,1,1000,"T4,0,1,\nd,1,1,1,1000,,0,1,', "row 5: .* is a quote left open"),
        ("c,1,1", "row 5, column num_gpu: it is empty"),
        ("c,1,000,1,1,1000,,0,1,0", "row 5: it has 10 values, but the header has 9"),
    ],
)
def test_a_bad_value_is_named_by_row_and_column(saved, row, message):
    with pytest.raises(BadRequest, match=message):
        read_jobs(saved(f"{JOBS}\n{row}\n"), timed=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no column sn"),
        ("sn,cpu_milli,gpu\na,1,1\n", "has no column memory_mib"),
        ("sn,cpu_milli,memory_mib,gpu\n", "has no rows"),
        ("sn,cpu_milli,memory_mib,gpu,GPU\na,1,1,1,2\n", "two columns called gpu"),
        ("sn,cpu_milli,memory_mib,gpu\na,1,1,1\na,1,1,1\n", "row 3, column sn: an earlier node"),
        ("sn,cpu_milli,memory_mib,gpu\na,0,1,1\n", "row 2, column cpu_milli"),
    ],
)
def test_a_bad_file_of_nodes_is_refused(saved, text, message):
    with pytest.raises(BadRequest, match=message):
        read_nodes(saved(text))
