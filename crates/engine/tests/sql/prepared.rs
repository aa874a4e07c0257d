//! Prepared queries: how often they are planned, and that they answer as their text would.

use std::sync::{Arc, Mutex};

use arrow::array::RecordBatch;
use thence_engine::Session;
use thence_engine::tables::Database;
use thence_error::{ErrorKind, Result};
use thence_files::output::{Once, WriteOptions};
use thence_parser::{Parameter, Parameters, Script, Statement, Template};
use thence_runtime::Resources;

use crate::client::{seeds, with_room};

const TABLES: &str = "
    CREATE TABLE t (id BIGINT, k VARCHAR, small INTEGER, x DOUBLE, price DECIMAL(10, 2),
        day DATE, ts TIMESTAMP, twice AS (id * 2));
    CREATE INDEX ON t (k);
    CREATE TABLE u (id BIGINT, label VARCHAR, ts TIMESTAMP);
    INSERT INTO t SELECT i, 'k' || (i % 5), nullif(i % 7, 0), i / 4, i / 4,
        DATE '2024-01-01' + CAST(i AS INTEGER), TIMESTAMP '2024-01-01' + i * INTERVAL 1 HOUR
    FROM range(40);
    INSERT INTO u SELECT i * 3, 'u' || i, TIMESTAMP '2024-01-01' + i * INTERVAL 4 HOUR
    FROM range(10);
    CREATE VIEW v AS SELECT id, k FROM t WHERE id < 30;
    CREATE FUNCTION f(a) AS a + 1;
";

/// A session on the database in a folder, with caches of its own.
struct Process(Session);

/// A result's columns and rows, or the kind and the message of its error.
type Answer = std::result::Result<String, (ErrorKind, String)>;

impl Process {
    fn open(folder: &tempfile::TempDir) -> Self {
        let resources = Resources::new(Some(1 << 28), Some(1), None);
        let mut session = Session::new(resources.clone(), None).unwrap();
        session.catalog.database = Some(Database::open(folder.path(), &resources).unwrap());
        session.streams = true;
        Self(session)
    }

    fn with_tables(folder: &tempfile::TempDir) -> Self {
        let mut process = Self::open(folder);
        process.run(TABLES).unwrap();
        process
    }

    fn execute(&mut self, statement: &Statement) -> Result<String> {
        let printed = Arc::new(Mutex::new(String::new()));
        let for_columns = printed.clone();
        let for_rows = printed.clone();
        let begin = move |schema| {
            *for_columns.lock().unwrap() += &format!("{schema:?}\n");
            Ok(())
        };
        let add = move |batch: RecordBatch| {
            for row in 0..batch.num_rows() {
                for column in batch.columns() {
                    let cell = arrow::util::display::array_value_to_string(column, row).unwrap();
                    *for_rows.lock().unwrap() += &format!("{cell}|");
                }
            }
            Ok(())
        };
        self.0.execute(statement, &WriteOptions::to_memory(Arc::new(Once::new(0, begin, add))))?;
        Ok(printed.lock().unwrap().clone())
    }

    fn run(&mut self, sql: &str) -> Result<()> {
        let script = Script::parse("query", sql)?;
        script.statements.iter().try_for_each(|statement| self.execute(statement).map(drop))
    }

    fn answer(&mut self, script: Result<Script>) -> Answer {
        let printed = script.and_then(|script| self.execute(&script.statements[0]));
        printed.map_err(|error| (error.kind, error.message.to_string()))
    }

    /// Returns the cells of a query's rows.
    fn cells(&mut self, sql: &str, values: &[Parameter]) -> String {
        let answer = self.answer(Script::with_parameters("query", sql, &numbered(values)));
        answer.unwrap().split_once('\n').unwrap().1.to_owned()
    }

    fn plannings(&self) -> u64 {
        self.0.catalog.database.as_ref().unwrap().plans.plannings()
    }
}

fn numbered(values: &[Parameter]) -> Parameters {
    (1..).map(|number: usize| number.to_string()).zip(values.iter().cloned()).collect()
}

fn cast(data_type: &str, text: String) -> Parameter {
    Parameter::Cast(data_type.to_owned(), text)
}

/// Returns a value of the kind that a letter names. Each `n` gives another.
fn value(kind: char, n: i64) -> Parameter {
    match kind {
        'n' => Parameter::Whole(n),
        '-' => Parameter::Whole(-n - 1),
        'k' => Parameter::Text(format!("k{n}")),
        '%' => Parameter::Text(format!("%{n}")),
        's' => Parameter::Text(n.to_string()),
        'f' => cast("DOUBLE", format!("{n}.25")),
        'p' => cast("DECIMAL(4,2)", format!("{n}.50")),
        'd' => cast("DATE", format!("2024-01-{:02}", n % 28 + 1)),
        't' => cast("TIMESTAMP", format!("2024-01-01 {:02}:00:00", n % 24)),
        'i' => cast("INTERVAL", format!("{n} hours")),
        'l' => Parameter::List((0..5).map(|step| Parameter::Whole(n + step * 3)).collect()),
        'u' => Parameter::Text(["day", "month", "hour"][n as usize % 3].to_owned()),
        _ => unreachable!("{kind} names no kind of value"),
    }
}

/// Queries whose plans depend on no value, each with the kinds of its parameters.
const GENERIC: [(&str, &str); 21] = [
    ("SELECT * FROM t WHERE id = $1", "n"),
    ("SELECT id FROM t WHERE $1 < small", "n"),
    ("SELECT id FROM t WHERE id > $1", "-"),
    ("SELECT id FROM t WHERE k = $1 AND x > $2 ORDER BY id DESC LIMIT 3", "kf"),
    ("SELECT id FROM t WHERE k LIKE $1", "%"),
    ("SELECT id FROM t WHERE id = $1::BIGINT", "s"),
    ("SELECT id FROM t WHERE id = $1", "s"),
    ("SELECT id FROM t WHERE price >= $1::NUMERIC", "p"),
    ("SELECT id FROM t WHERE day BETWEEN $1 AND DATE '2024-02-05'", "d"),
    ("SELECT id FROM t WHERE ts >= $1 - $2 AND ts < $1", "ti"),
    ("SELECT id FROM t WHERE id IN $1", "l"),
    ("SELECT id FROM t WHERE id = ANY($1)", "l"),
    ("SELECT id FROM t WHERE $1 IS NULL OR k = $1", "k"),
    ("SELECT id + $1 AS moved, abs(x - $2) AS gap FROM t WHERE id % $1 = 0", "nf"),
    (
        "SELECT k, sum(CASE WHEN id > $1 THEN x END) AS s FROM t GROUP BY k HAVING count(*) > $1",
        "n",
    ),
    ("SELECT t.id, label FROM t JOIN u ON t.id = u.id WHERE t.id > $1 AND k <> $2", "nk"),
    ("SELECT t.id FROM t JOIN u USING (id) WHERE day > $1 AND label LIKE $2", "d%"),
    ("SELECT id FROM t WHERE id IN (SELECT id FROM u WHERE ts > $1)", "t"),
    ("WITH w AS (SELECT * FROM v WHERE k = $1) SELECT count(*), max(f(id)) FROM w", "k"),
    ("SELECT id FROM t WHERE id = $1 UNION ALL SELECT id FROM u WHERE id < $1", "n"),
    ("SELECT t.id, label FROM t ASOF JOIN u ON t.ts >= u.ts WITHIN '2h' WHERE k = $1", "k"),
];

/// Queries with a value that shapes the plan, or that may.
const SHAPED: [(&str, &str); 17] = [
    ("SELECT id FROM t WHERE id > $1 LIMIT $2", "nn"),
    ("SELECT id, k FROM t ORDER BY $1", "n"),
    ("SELECT $1, id + $1 FROM t WHERE id < 2", "n"),
    ("SELECT $1 AS c, count(*) FROM t GROUP BY c", "n"),
    ("SELECT id % $1 AS m, count(*) FROM t GROUP BY id % $1", "n"),
    ("SELECT date_trunc($1, ts) AS c FROM t", "u"),
    ("SELECT round(price, $1) AS c, lag(id, $1) OVER (ORDER BY id) AS d FROM t", "n"),
    ("SELECT id FROM t WHERE k ~ $1", "k"),
    ("SELECT id FROM t WHERE id * $1 = 12", "n"),
    ("SELECT id FROM t WHERE $1 > 3 AND 10 // (id - 5) > 0", "n"),
    ("SELECT id FROM t WHERE id <> $1 AND 10 // (id - $2) > 0", "nn"),
    ("SELECT id FROM t WHERE id BETWEEN $1 AND $2 AND id NOT IN ($1, $2)", "nn"),
    ("SELECT id FROM t WHERE price = coalesce(CAST($1 AS DECIMAL(6, 2)), 1)", "s"),
    ("SELECT t.id, label FROM t LEFT JOIN u ON t.id = u.id AND u.id > $1 WHERE t.id < $1", "n"),
    ("SELECT * FROM range($1)", "n"),
    ("PIVOT (SELECT k, id FROM t WHERE id < $1) ON k USING sum(id)", "n"),
    ("SELECT id FROM t WHERE ts > TIMESTAMP '2024-01-01' + INTERVAL $1 HOUR", "n"),
];

#[test]
fn a_query_is_planned_with_its_first_values_and_once_more_for_all_others() {
    with_room(|| {
        let folder = tempfile::tempdir().unwrap();
        let mut process = Process::with_tables(&folder);
        let mut counts = Vec::new();
        for (sql, kinds) in GENERIC {
            let before = process.plannings();
            for n in 3..9 {
                let values: Vec<_> = kinds.chars().map(|kind| value(kind, n)).collect();
                process.cells(sql, &values);
                process.run("INSERT INTO u VALUES (100, 'more', NULL)").unwrap();
            }
            counts.push((sql, process.plannings() - before));
        }
        counts.retain(|(_, plannings)| *plannings != 2);
        assert_eq!(counts, []);
    });
}

#[test]
fn a_plan_is_made_again_only_for_a_new_definition_or_a_value_that_shapes_it() {
    with_room(|| {
        let folder = tempfile::tempdir().unwrap();
        let mut process = Process::with_tables(&folder);
        let mut check = |before: &str, values: [i64; 2], cells: &str, plannings: u64| {
            process.run(before).unwrap();
            let earlier = process.plannings();
            let sql = "SELECT f(id) FROM v WHERE id >= $1 LIMIT $2";
            assert_eq!(process.cells(sql, &values.map(Parameter::Whole)), cells, "{before}");
            assert_eq!(process.plannings() - earlier, plannings, "{before} {values:?}");
        };
        check("", [3, 1], "4|", 1);
        check("", [3, 1], "4|", 0);
        check("", [4, 1], "5|", 1);
        check("", [5, 1], "6|", 0);
        check("", [5, 2], "6|7|", 1);
        check("", [6, 1], "7|", 0);
        check("INSERT OVERWRITE t (id) VALUES (20)", [7, 1], "21|", 0);
        check("BEGIN; INSERT OVERWRITE t (id) VALUES (25)", [8, 1], "26|", 0);
        check("ROLLBACK", [8, 1], "21|", 0);
        check("CREATE OR REPLACE FUNCTION f(a) AS a + 2", [8, 1], "22|", 1);
        check("CREATE TEMP VIEW v AS SELECT 9 AS id", [8, 1], "11|", 1);
        check("DROP VIEW v", [8, 1], "22|", 0);
        check("ALTER TABLE t ADD COLUMN extra BIGINT", [8, 1], "22|", 1);
        // The derived column `twice` is `id * 2`, which only a plan for this value can read.
        check("", [2, 1], "22|", 1);
    });
}

#[test]
fn a_query_of_the_time_or_of_a_system_table_is_never_reused() {
    with_room(|| {
        let folder = tempfile::tempdir().unwrap();
        let mut process = Process::with_tables(&folder);
        for sql in
            ["FROM t WHERE ts < now()", "FROM t WHERE day < current_date", "FROM system.tables"]
        {
            let before = process.plannings();
            (0..3).for_each(|_| process.run(sql).unwrap());
            assert_eq!(process.plannings() - before, 3, "{sql}");
        }
    });
}

#[test]
fn a_reused_plan_tells_its_transaction_which_rows_it_has_read() {
    with_room(|| {
        let folder = tempfile::tempdir().unwrap();
        let mut reader = Process::with_tables(&folder);
        let mut writer = Process::open(&folder);
        let sql = "SELECT count(*) FROM u WHERE id = $1";
        for (read, written, conflicts) in
            [(501, 601, false), (502, 602, false), (503, 502, false), (504, 504, true)]
        {
            reader.run("BEGIN").unwrap();
            reader.cells(sql, &[Parameter::Whole(read)]);
            writer.run(&format!("INSERT INTO u (id) VALUES ({written})")).unwrap();
            let error = reader.run("INSERT INTO u (id) VALUES (0); COMMIT").err();
            assert_eq!(error.map(|error| error.kind), conflicts.then_some(ErrorKind::Conflict));
        }
        assert_eq!(reader.plannings(), 2);
    });
}

#[test]
fn a_cached_plan_does_not_keep_a_dropped_table() {
    with_room(|| {
        let folder = tempfile::tempdir().unwrap();
        let mut process = Process::open(&folder);
        process.run("CREATE TABLE w AS FROM range(3); FROM w; FROM w; DROP TABLE w").unwrap();
        let tables = std::fs::read_dir(folder.path().join("tables"));
        assert_eq!(tables.map_or(0, Iterator::count), 0);
    });
}

/// Returns a value of the given kind, or now and then one that planning treats specially.
fn random_value(kind: char, random: &mut fastrand::Rng) -> Parameter {
    let usual = value(kind, random.i64(0..8));
    let odd_texts = ["", "nan", "NA", "it's", "%", ".*", "99999999999999999999", "-0"];
    let odd_text = odd_texts[random.usize(..odd_texts.len())].to_owned();
    match (random.u8(..12), usual) {
        (0, _) if kind != 'l' => Parameter::Null,
        (1 | 2, Parameter::Text(_)) => Parameter::Text(odd_text),
        (1 | 2, Parameter::Cast(data_type, _)) => Parameter::Cast(data_type, odd_text),
        (1, Parameter::Whole(_)) if kind == '-' => Parameter::Whole(i64::MIN),
        (_, usual) => usual,
    }
}

#[test]
fn a_prepared_query_answers_as_its_text_does_while_rows_and_definitions_change() {
    let changes = [
        "INSERT INTO t (id, k, x) VALUES (4, 'k1', 'nan'), (NULL, NULL, -0.0)",
        "INSERT INTO u VALUES (5, 'five', '2024-01-03')",
        "INSERT OVERWRITE u SELECT id + 1, label, ts FROM u",
        "MAINTAIN t",
        "CREATE INDEX IF NOT EXISTS by_id ON t (id)",
        "CREATE OR REPLACE VIEW v AS SELECT id + 1 AS id, k FROM t",
        "CREATE OR REPLACE FUNCTION f(a) AS a * 3",
        "ALTER TABLE t ADD COLUMN IF NOT EXISTS extra BIGINT",
        "CREATE OR REPLACE TABLE u AS SELECT CAST(id AS INTEGER) AS id, label, ts FROM u",
    ];
    with_room(move || {
        for seed in seeds(1) {
            let mut random = fastrand::Rng::with_seed(seed);
            let folder = tempfile::tempdir().unwrap();
            let mut process = Process::with_tables(&folder);
            for (sql, kinds) in GENERIC.into_iter().chain(SHAPED) {
                let template = Template::new("query", sql).unwrap();
                for _ in 0..12 {
                    if random.u8(..8) == 0 {
                        process.run(changes[random.usize(..changes.len())]).unwrap();
                    }
                    let values: Vec<_> =
                        kinds.chars().map(|kind| random_value(kind, &mut random)).collect();
                    let script = template.bind(&numbered(&values)).unwrap();
                    let text = script.statements[0].sql();
                    let expected = Process::open(&folder).answer(Script::parse("query", &text));
                    assert_eq!(process.answer(Ok(script)), expected, "seed {seed}: {text}");
                }
            }
        }
    });
}
