"""Streams against a real broker, which `scripts/kafka start` provides. `KAFKA_PORT` says where."""

import json
import os
import random
import subprocess
import time
import uuid
from pathlib import Path

import pytest
from running import Running, stream, text_of, until
from serving import Server

if "KAFKA_PORT" not in os.environ:
    pytest.skip("KAFKA_PORT names no broker", allow_module_level=True)

import confluent_kafka as kafka
from confluent_kafka.admin import AdminClient, NewTopic

pytestmark = pytest.mark.usefixtures("thence")

PORT = int(os.environ["KAFKA_PORT"])
BROKER = f"127.0.0.1:{PORT}"
CLIENT = {"bootstrap.servers": BROKER, "log_level": 0}
SCRIPT = Path(__file__).parent.parent / "scripts/kafka"
COLUMNS = "(t BIGINT, k TEXT, v BIGINT)"
SUMS = "SELECT window_end, k, sum(v) AS total FROM tumble(TABLE(a), DESCRIPTOR(t), 10) GROUP BY ALL"


def topic(partitions=1):
    admin, name = AdminClient(CLIENT), uuid.uuid4().hex
    admin.create_topics([NewTopic(name, partitions)])[name].result()
    return name


def put(name, messages, **settings):
    """Each message is a partition and a value, and a dict is JSON."""
    producer = kafka.Producer(CLIENT | {"enable.idempotence": True} | settings)
    for partition, value in messages:
        value = json.dumps(value) if isinstance(value, dict) else value
        producer.produce(name, value, partition=partition)
    assert producer.flush(60) == 0


def committed(name):
    consumer = kafka.Consumer(CLIENT | {"group.id": "test", "enable.partition.eof": True})
    consumer.assign([kafka.TopicPartition(name, 0, kafka.OFFSET_BEGINNING)])
    values = []
    while (message := consumer.poll(60)) is not None and not message.error():
        values.append(message.value().decode())
    consumer.close()
    return values


def source(name, address, more=""):
    path = f"kafka://{BROKER}/{address}"
    return f"CREATE SOURCE {name} {COLUMNS} FROM '{path}' WITH (known = 't'{more});"


def tape(seed, count):
    rng = random.Random(seed)
    return [{"t": t // 3, "k": rng.choice("abcde"), "v": rng.randrange(99)} for t in range(count)]


def by_key(rows):
    return [(ord(row["k"]) % 3, row) for row in rows]


def in_batch(thence, tables, query):
    for name, rows in tables.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    declared = "".join(f"CREATE SOURCE {n} FROM '{n}.jsonl' WITH (known = 't');" for n in tables)
    return thence("sql", declared + query, "--format", "jsonl").splitlines()


def test_partitions_of_json_and_csv_give_the_rows_of_a_batch_in_time_order(thence):
    left, right, tables = topic(3), topic(3), {"a": tape(1, 9_000), "b": tape(2, 9_000)}
    put(left, by_key(tables["a"]), **{"compression.type": "zstd"})
    put(right, [(place, "{t},{k},{v}".format(**row)) for place, row in by_key(tables["b"])])
    query = "SELECT a.*, b.v AS w FROM a ASOF LEFT JOIN b ON a.k = b.k"
    script = (
        source("a", left, ", bounded") + source("b", right, ", bounded, format = 'csv'") + query
    )
    lines = stream(script, "--format", "jsonl").stdout.splitlines()
    assert sorted(lines) == sorted(in_batch(thence, tables, query))
    turns = [(row["t"], ord(row["k"]) % 3) for row in map(json.loads, lines)]
    assert turns == sorted(turns)


def test_an_idle_partition_is_named_or_timed_out():
    name = topic(2)
    put(name, [(0, {"t": t, "k": "a", "v": 1}) for t in (1, 25)])
    with Running(source("a", name) + SUMS) as job:
        job.says(f"{name}, partition 1, which is idle")
        job.gives("window_end,k,total\n")
        put(name, [(1, {"t": 10})])
        job.gives("window_end,k,total\n10,a,1\n")
    with Running(source("a", name) + SUMS, "--idle-timeout", "1s") as job:
        job.gives("window_end,k,total\n10,a,1\n20,,\n")


def test_a_bad_message_names_its_offset_or_is_set_aside():
    name = topic()
    put(name, [(0, value) for value in ['{\n"T": 1}', "{", None, b"\xff", {"t": "x"}, {"t": 2}]])
    script = source("a", name, ", bounded") + "SELECT t FROM a"
    assert "partition 0, offset 2" in stream(script, code=1).stderr
    assert stream(script, "--rejects", "bad.jsonl").stdout == "t\n1\n2\n"
    assert sorted(json.loads(line)["line"] for line in text_of("bad.jsonl").splitlines()) == [
        1,
        2,
        3,
        4,
    ]


def test_tls_and_sasl_settings_pass_through_and_stay_secret():
    name, out = topic(), topic()
    put(name, [(0, {"t": 1, "k": 'say "a",\nb'})])
    authority = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    settings = {"security.protocol": "SASL_SSL", "sasl.mechanism": "PLAIN", "sasl.username": "test"}
    settings |= {
        "sasl.password": "loopback",
        "ssl.ca.location": authority / f"thence/kafka/{PORT}/ca.pem",
    }
    given = "".join(f", {name} = '{value}'" for name, value in settings.items())
    script = (source("a", name, ", bounded" + given) + "FROM a").replace(
        str(PORT), str(PORT + 2), 1
    )
    query = "&".join(f"{name}={value}" for name, value in settings.items())
    stream(script, "--format", "csv", "-o", f"kafka://127.0.0.1:{PORT + 2}/{out}?key=t&{query}")
    assert committed(out) == ['1,"say ""a"",\nb",']
    with Running(script.replace("loopback", "mistaken")) as job:
        job.says("uthentication failed")
        assert "mistaken" not in text_of("stderr")


def test_a_topic_gets_each_row_once_through_kill_9_and_a_broker_that_goes_away(thence):
    name, out, rows, rng = topic(3), topic(), tape(3, 24_000), random.Random(3)
    words = [source("a", name) + SUMS, "-o", f"kafka://{BROKER}/{out}"]
    words += ["--checkpoint", "state", "--checkpoint-every", "0"]
    for start in range(0, 20_000, 2_000):
        put(name, by_key(rows[start : start + 2_000]))
        with Running(*words) as job:
            job.checkpoints("state")
            time.sleep(rng.choice([0, 0.01, 0.05, 0.2, 0.5]))
    with Running(*words) as job:
        put(name, by_key(rows[20_000:22_000]))
        for verb in "stop", "start":
            subprocess.run([SCRIPT, verb], check=True)
        put(name, by_key(rows[22_000:]) + [(place, {"t": 10**6}) for place in range(3)])
        expected = in_batch(thence, {"a": rows}, SUMS)
        until(lambda: len(committed(out)) >= len(expected) or job.process.poll() is not None, 120)
        assert sorted(committed(out)) == sorted(expected), text_of("stderr")
        assert job.stop() == 130


def test_a_pipeline_with_a_join_and_windows_writes_once_through_kills():
    trades, quotes, rng = topic(2), topic(), random.Random(1)
    query = """SELECT window_end, sum(a.v * b.v) FROM tumble(TABLE(a), DESCRIPTOR(t), 10) a
        ASOF JOIN b ON a.k = b.k GROUP BY 1"""
    with Server("--allow-kafka", BROKER) as server:
        server.sql(source("a", trades, ", kafka.sasl.password = 'hunter2'") + source("b", quotes))
        server.sql(
            "CREATE TABLE sums (t BIGINT, total BIGINT); "
            f"CREATE PIPELINE p AS INSERT INTO sums {query}"
        )
        for start in range(0, 500, 100):
            times = range(start, start + 100)
            put(trades, [(t % 2, {"t": t, "k": "x", "v": t}) for t in times])
            put(quotes, [(0, {"t": t, "k": "x", "v": t % 7}) for t in times])
            time.sleep(rng.random())
            server.kill()
            server.start()
        wanted = [
            (end, sum(t * (t % 7) for t in range(end - 10, end))) for end in range(10, 500, 10)
        ]
        until(lambda: len(server.sql("FROM sums")) >= len(wanted))
        assert server.sql("FROM sums") == wanted
        until(lambda: server.sql("SELECT lag, watermark FROM system.pipelines") == [(0, "498")])
        tables = [
            server.sql(f"FROM system.{own}") for own in ("pipelines", "sources", "definitions")
        ]
        assert "hunter2" not in f"{tables}{text_of('log')}"


def keyed(name, partitioner, rows):
    producer = kafka.Producer(CLIENT | {"partitioner": partitioner, "enable.idempotence": True})
    for row in rows:
        producer.produce(name, json.dumps(row), key=row["k"])
    assert producer.flush(60) == 0


@pytest.mark.parametrize("partitioner", ["murmur2", "consistent", "fnv1a"])
def test_the_shards_rows_together_are_one_runs(partitioner):
    names, rng = (topic(3), topic(3)), random.Random(1)
    for name in names:
        keyed(
            name,
            partitioner,
            [{"t": t, "k": f"key{'x' * (t % 5)}{rng.randrange(9)}", "v": t} for t in range(600)],
        )
    more = ", key = 'k', bounded = true"
    query = """SELECT window_end, a.k, sum(b.v) FROM tumble(TABLE(a), DESCRIPTOR(t), 50) a
        ASOF JOIN b ON a.k = b.k GROUP BY ALL"""
    job = source("a", names[0], more) + source("b", names[1], more) + query
    shards = [
        stream(job, "--shard", f"{own}/2", "--checkpoint", str(own)).stdout.split("\n")[1:-1]
        for own in (0, 1)
    ]
    assert all(shards)
    assert sorted(shards[0] + shards[1]) == sorted(stream(job).stdout.split("\n")[1:-1])
    assert "another query" in stream(job, "--shard", "1/2", "--checkpoint", "0", code=2).stderr


def test_what_cannot_be_sharded_is_refused():
    name, more = topic(2), ", key = 'k', bounded = true"
    keyed(name, "murmur2", [{"t": t, "k": f"k{t}", "v": 1} for t in range(60)])
    sources = source("a", name, more) + source("b", topic(4), more)
    for query, words in [
        (SUMS.replace(" k,", ""), "GROUP BY is not confined"),
        (SUMS.replace(" k,", " k::INT,"), "GROUP BY is not confined"),
        ("FROM a LIMIT 1", "LIMIT"),
        ("FROM range(1)", "no Kafka"),
        ("FROM a ASOF JOIN b ON a.v = b.v", "join is not confined"),
        ("FROM a ASOF JOIN b USING (k)", "not partitioned alike"),
        ("SELECT lag(v) OVER (ORDER BY t) FROM a", "window function"),
    ]:
        assert words in stream(sources + query, "--shard", "0/2", code=2).stderr
    stream(sources + SUMS, "--shard", "0/2")
    put(name, [(0, {"t": 60, "k": f"k{own}", "v": 1}) for own in range(9)])
    assert "is in the wrong partition" in stream(sources + SUMS, "--shard", "0/2", code=1).stderr
    stream(source("a", name, more + ", partitioner = 'custom'") + SUMS, "--shard", "0/2")
