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
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic

pytestmark = pytest.mark.usefixtures("thence")

PORT = int(os.environ["KAFKA_PORT"])
BROKER = f"127.0.0.1:{PORT}"
CLIENT = {"bootstrap.servers": BROKER, "log_level": 0}
SCRIPT = Path(__file__).parent.parent / "scripts/kafka"
COLUMNS = "(t BIGINT, k TEXT, v BIGINT)"
SUMS = "SELECT window_end, k, sum(v) AS total FROM tumble(TABLE(a), DESCRIPTOR(t), 10) GROUP BY ALL"


def topic(partitions=1, name=None):
    admin, name = AdminClient(CLIENT), name or uuid.uuid4().hex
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
    put(name, [(0, value) for value in ['{\n"T": 1}', "{", "", b"\xff", {"t": "x"}, {"t": 2}]])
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
            server.sql(f"FROM system.{table}") for table in ("pipelines", "sources", "definitions")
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
        stream(job, "--shard", f"{shard}/2", "--checkpoint", str(shard)).stdout.split("\n")[1:-1]
        for shard in (0, 1)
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
    put(name, [(0, {"t": 60, "k": f"k{key}", "v": 1}) for key in range(9)])
    assert "is in the wrong partition" in stream(sources + SUMS, "--shard", "0/2", code=1).stderr
    stream(source("a", name, more + ", partitioner = 'custom'") + SUMS, "--shard", "0/2")


def grow(name, partitions):
    admin = AdminClient(CLIENT)
    admin.create_partitions([NewPartitions(name, partitions)])[name].result()
    until(lambda: len(admin.list_topics(name).topics[name].partitions) == partitions)


def make_again(name):
    admin = AdminClient(CLIENT)
    admin.delete_topics([name])[name].result()
    topic(name=name)


def expire(name, partition=0):
    admin = AdminClient(CLIENT)
    place = kafka.TopicPartition(name, partition, kafka.OFFSET_END)
    for done in admin.delete_records([place]).values():
        done.result()


def at(partition, *times):
    return [(partition, {"t": t, "k": "a", "v": 1}) for t in times]


def times_of(name):
    """The arguments of a job that copies a topic's times to a file, and can resume."""
    return source("a", name) + "SELECT t FROM a", "--checkpoint", "state", "-o", "out.csv"


def test_a_topic_that_is_made_again_stops_a_job_that_runs_or_resumes():
    name = topic()
    put(name, at(0, 1, 2))
    with Running(*times_of(name), "--checkpoint-every", "0") as job:
        job.gives("t\n1\n2\n", "out.csv")
        make_again(name)
        put(name, at(0, 11, 12, 13))
        job.says("made again")
        assert job.process.wait(60) == 2
    assert "made again" in stream(*times_of(name), code=2).stderr
    assert text_of("out.csv") == "t\n1\n2\n"


def test_only_messages_that_expire_unread_are_an_error():
    name = topic()
    producer = kafka.Producer(CLIENT | {"transactional.id": name})
    producer.init_transactions()
    for t, end in (1, producer.commit_transaction), (2, producer.abort_transaction):
        producer.begin_transaction()
        producer.produce(name, json.dumps({"t": t}))
        producer.flush()
        end()
    reader = kafka.Consumer(CLIENT | {"group.id": "test"})
    until(lambda: reader.get_watermark_offsets(kafka.TopicPartition(name, 0)) == (0, 4))
    reader.close()
    with Running(*times_of(name)) as job:
        job.gives("t\n1\n", "out.csv")
        assert job.stop() == 130
    expire(name)
    put(name, at(0, 3))
    with Running(*times_of(name)) as job:
        job.gives("t\n1\n3\n", "out.csv")
        assert job.stop() == 130
    put(name, at(0, 4))
    expire(name)
    assert "no longer in the topic" in stream(*times_of(name), code=1).stderr


def test_expiry_is_noticed_in_a_partition_that_had_given_nothing():
    name = topic(2)
    script = f"CREATE SOURCE a {COLUMNS} FROM 'kafka://{BROKER}/{name}'; SELECT t FROM a"
    put(name, at(0, 1))
    with Running(script, "--checkpoint", "state") as job:
        job.gives("t\n1\n")
        assert job.stop() == 130
    put(name, at(1, 2))
    expire(name, 1)
    assert "partition 1" in stream(script, "--checkpoint", "state", code=1).stderr


@pytest.mark.parametrize(
    "query",
    [
        SUMS,
        "SELECT DISTINCT t FROM a",
        "SELECT t, sum(v) OVER (ORDER BY t) AS total FROM a",
        "SELECT a.t, b.t AS u FROM a ASOF JOIN a AS b ON a.k = b.k AND a.t > b.t",
    ],
)
def test_new_partitions_are_read_by_a_job_that_runs_or_resumes(thence, query):
    name, rows = topic(), []
    words = source("a", name) + query, "--checkpoint", "state", "-o", "out.jsonl"

    def send(partitions, start):
        # The old partitions come first, and would leave the new one's rows behind.
        for partition in range(partitions):
            messages = at(partition, *range(start + partition, start + 50, partitions))
            put(name, messages + at(partition, start + 50), **{"enable.idempotence": False})
            rows.extend(row for _, row in messages + at(partition, start + 50))

    def has_written(least):
        lines = text_of("out.jsonl").splitlines(keepends=True)
        times = [next(iter(json.loads(line).values())) for line in lines if line.endswith("\n")]
        return max(times, default=0) >= least or job.process.poll() is not None

    with Running(*words) as job:
        send(1, 0)
        until(lambda: has_written(40))
        grow(name, 2)
        send(2, 100)
        until(lambda: has_written(140))
        assert job.stop() == 130, text_of("stderr")
    grow(name, 4)
    send(4, 200)
    with Running(*words) as job:
        until(lambda: has_written(240))
        assert job.stop() == 130, text_of("stderr")
    send(4, 300)
    rows.sort(key=lambda row: row["t"])
    expected = [
        line
        for line in in_batch(thence, {"a": rows}, query)
        if next(iter(json.loads(line).values())) < 350
    ]
    with Running(*words) as job:
        until(lambda: has_written(340) and text_of("out.jsonl").count("\n") >= len(expected))
    assert text_of("out.jsonl").splitlines()[: len(expected)] == expected, text_of("stderr")


def test_a_new_partition_needs_no_checkpoint_and_cannot_turn_time_back():
    name = topic()
    put(name, at(0, 1, 25))
    with Running(
        f"CREATE SOURCE a {COLUMNS} FROM 'kafka://{BROKER}/{name}'; SELECT t FROM a"
    ) as job:
        job.gives("t\n1\n25\n")
        grow(name, 2)
        put(name, at(1, 30))
        job.gives("t\n1\n25\n30\n")
    put(name, at(0, 30))
    with Running(source("a", name) + SUMS) as job:
        job.gives("window_end,k,total\n10,a,1\n30,a,1\n")
        grow(name, 3)
        put(name, at(2, 5))
        job.says("too late")


def test_shards_that_go_by_key_refuse_a_new_partition():
    name = topic(2)
    words = source("a", name, ", key = 'k'") + SUMS, "--shard", "0/2", "--checkpoint", "state"
    with Running(*words) as job:
        until(Path("state/state").exists)
        grow(name, 3)
        job.says("moves keys between shards")
    assert "moves keys between shards" in stream(*words, code=2).stderr


@pytest.mark.parametrize("form", ["json", "csv"])
def test_a_tombstone_deletes_its_key_at_its_timestamp(form):
    name, producer = topic(), kafka.Producer(CLIENT)
    for key in "a", 'b,"', "c":
        row = {"k": key, "ts": "1970-01-01T09:00:01", "v": 1}
        line = '"{}",{ts},{v},'.format(key.replace('"', '""'), **row)
        producer.produce(name, json.dumps(row) if form == "json" else line, key=key)
    producer.produce(name, None, key='b,"', timestamp=5_000)
    producer.produce(name, None, key='{"K": "c", "ts": "1970-01-01T09:00:07"}')
    producer.flush()
    script = f"""CREATE SOURCE a (k TEXT, ts TIMESTAMP, v BIGINT, gone BOOLEAN)
        FROM 'kafka://{BROKER}/{name}' WITH (key = 'k', known = 'ts', deleted = 'gone',
            timezone = 'Asia/Tokyo', format = '{form}', bounded);
        CREATE SOURCE b FROM 'b.csv' WITH (key = 'k', known = 'ts');
        SELECT second(b.ts) AS s, count(v) AS present
        FROM b ASOF LEFT JOIN a USING (k) GROUP BY 1"""
    keys = "a", '"b,"""', "c"
    lines = (f"{key},1970-01-01T09:00:0{second}\n" for second in (4, 5, 7) for key in keys)
    Path("b.csv").write_text("k,ts\n" + "".join(lines))
    assert stream(script).stdout == "s,present\n4,3\n5,2\n7,1\n"
    put(name, [(0, None)])
    assert "its key does not give k" in stream(script, code=1).stderr


def test_a_tombstone_is_otherwise_counted_and_can_be_kept():
    name = topic()
    put(name, [*at(0, 1), (0, None), (0, None), *at(0, 2)])
    script = source("a", name, ", bounded") + "SELECT t FROM a"
    done = stream(script)
    assert done.stdout == "t\n1\n2\n"
    assert "2 tombstone(s) were skipped" in done.stderr
    assert "2 rows rejected" in done.stderr
    stream(script, "--rejects", "bad.jsonl")
    assert [json.loads(line)["line"] for line in text_of("bad.jsonl").splitlines()] == [1, 2]


def test_rows_are_committed_before_their_transaction_times_out():
    name, out = topic(), topic()
    output = f"kafka://{BROKER}/{out}?transaction.timeout.ms="
    words = source("a", name) + "SELECT t FROM a", "--checkpoint", "state"
    words += "--checkpoint-every", "1d", "-o"
    assert "refuses a transaction.timeout.ms" in stream(*words, output + "9999999", code=2).stderr
    with Running(*words, output + "4000"):
        until(Path("state/state").exists)
        put(name, at(0, 1))
        until(lambda: committed(out) == ['{"t":1}'])


def test_an_output_topic_that_is_made_again_stops_a_job_that_runs_or_resumes():
    name, out = topic(), topic()
    words = source("a", name) + "FROM a", "--checkpoint", "c", "-o", f"kafka://{BROKER}/{out}"
    put(name, at(0, 1))
    with Running(*words) as job:
        until(lambda: committed(out))
        make_again(out)
        put(name, at(0, 2))
        job.says("made again")
    assert "made again" in stream(*words, code=2).stderr


@pytest.mark.parametrize("shards", [[()], [("--shard", "0/2"), ("--shard", "1/2")]])
def test_a_bounded_load_takes_what_is_new_though_it_is_edited_and_the_topic_grows(thence, shards):
    name = topic(2)
    thence("sql", "--db", "db", "CREATE TABLE loaded (t BIGINT)")

    def load(value):
        script = source("a", name, ", bounded") + f"INSERT INTO loaded SELECT {value} FROM a"
        for shard in shards:
            stream(script, "--db", "db", *shard)
        return thence("sql", "--db", "db", "FROM loaded ORDER BY t").split()[1:]

    put(name, at(0, 1) + at(1, 2))
    assert load("t") == load("t") == ["1", "2"]
    grow(name, 3)
    put(name, at(1, 3) + at(2, 4))
    assert load("t") == ["1", "2", "3", "4"]
    grow(name, 4)
    put(name, at(0, 5) + at(3, 6))
    assert load("t * 10") == ["1", "2", "3", "4", "50", "60"]
