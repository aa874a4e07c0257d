//! Random queries give the same rows in the same order with indexes, without them, and from a file.

use fastrand::Rng;
use thence_runtime::Resources;
use thence_simulation::{Disk, DiskEvent, DiskFault};

use crate::client::{Client, seeds, with_room};
use crate::model::HOUR;

const COLUMNS: &str =
    "n INT, s VARCHAR, x DOUBLE, b BOOLEAN, p DECIMAL(9, 2), u BIGINT, ts TIMESTAMP";
const FLOATS: [&str; 9] = ["0.0", "-0.0", "nan", "-nan", "inf", "1.25", "-2.5", "7", "0.5"];

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// Returns a query of `count` rows, whose values are hashes of their row numbers.
fn rows(rng: &mut Rng, count: usize, start: usize) -> String {
    let mut hash = |modulus: usize| {
        format!("((i + {}) * (i + {}) % 1000003 % {modulus})", rng.u32(..999), rng.u32(1000..9999))
    };
    let floats = FLOATS.join("', '");
    let columns = [
        format!("nullif({}, 3)::INT", hash(12)),
        format!("nullif(repeat('é', {}::INT * 30) || {}, '5')", hash(2), hash(9)),
        format!("['{floats}'][{} + 1]::DOUBLE", hash(10)),
        format!("nullif({}, 2) = 1", hash(3)),
        format!("(nullif({}, 7) / 4)::DECIMAL(9, 2)", hash(300)),
        hash(5000),
        format!(
            "TIMESTAMP '2024-01-01' + ((i + {start}) // 40 - {}) * INTERVAL '1 hour'",
            hash(30)
        ),
    ];
    format!("SELECT {} FROM range({count})", columns.join(", "))
}

fn literal(rng: &mut Rng, column: &str) -> String {
    match column {
        _ if rng.u8(..25) == 0 => "NULL".to_owned(),
        "s" => format!("'{}{}'", "é".repeat(30 * rng.usize(..2)), rng.u8(..10)),
        "x" => format!("'{}'::DOUBLE", pick(rng, &FLOATS)),
        "b" => rng.bool().to_string(),
        "p" => format!("{}.25", rng.u8(..80)),
        "u" => rng.u16(..5000).to_string(),
        "ts" => format!("TIMESTAMP '2024-01-0{} 0{}:00:00'", rng.u8(1..9), rng.u8(..9)),
        _ => rng.i8(-1..13).to_string(),
    }
}

fn condition(rng: &mut Rng, depth: u8) -> String {
    let column = pick(rng, &["n", "n", "s", "s", "x", "b", "p", "u", "ts", "d"]);
    match rng.u8(if depth == 0 { 3 } else { 0 }..12) {
        0 | 1 => format!(
            "({} {} {})",
            condition(rng, depth - 1),
            pick(rng, &["AND", "OR"]),
            condition(rng, depth - 1)
        ),
        2 => format!("NOT ({})", condition(rng, depth - 1)),
        3 => format!("{column} IS {}NULL", pick(rng, &["", "NOT "])),
        4 => format!(
            "{column} {}IN ({})",
            pick(rng, &["", "NOT "]),
            (0..rng.u8(1..7)).map(|_| literal(rng, column)).collect::<Vec<_>>().join(", ")
        ),
        5 => format!("{column} BETWEEN {} AND {}", literal(rng, column), literal(rng, column)),
        6 => pick(rng, &["b", "s LIKE '%1'", "n % 2 = 0", "n + 1 > 5"]).to_owned(),
        _ => format!(
            "{column} {} {}",
            pick(rng, &["=", "=", "=", "<>", "<", "<=", ">", ">=", "IS DISTINCT FROM"]),
            literal(rng, column)
        ),
    }
}

fn query(rng: &mut Rng) -> String {
    let test = (0..rng.u8(..3))
        .map(|_| condition(rng, 2))
        .chain(["true".to_owned()])
        .collect::<Vec<_>>()
        .join(" AND ");
    let totals = [
        "count(*)", "sum(u)", "avg(u)", "min(x)", "max(x)", "count(x)", "sum(p)", "avg(p)",
        "max(ts)", "sum(d)",
    ];
    let totals = (0..rng.u8(1..4)).map(|_| pick(rng, &totals)).collect::<Vec<_>>().join(", ");
    let keys = (0..rng.u8(1..3))
        .map(|_| pick(rng, &["n", "s", "b", "x", "d", "length(s)", "u"]))
        .collect::<Vec<_>>()
        .join(", ");
    match rng.u8(..8) {
        0 | 1 => format!("FROM t WHERE {test}"),
        2 => format!("SELECT count(*) FROM t WHERE {test}"),
        3 => format!("SELECT {totals} FROM t WHERE {test}"),
        4 => {
            let key = pick(rng, &["n", "s", "u"]);
            let left = (0..rng.u8(1..5))
                .map(|_| format!("({}, {})", literal(rng, key), literal(rng, "ts")))
                .collect::<Vec<_>>()
                .join(", ");
            let on = pick(
                rng,
                &["at >= ts", "at >= ts", "at > ts", "at <= ts", "at >= ts AND u <> day(at)"],
            );
            let rule = pick(rng, &["", "LATEST BY p", "WITHIN INTERVAL '3 hours'"]);
            let rule = if on.contains('<') { "" } else { rule };
            format!(
                "FROM (VALUES {left}, ({}, TIMESTAMP '2030-01-01')) l(k, \"at\") ASOF LEFT JOIN (FROM t WHERE {test}) r ON k = {key} AND {on} {rule}",
                if key == "s" { "'1'" } else { "1" }
            )
        }
        _ => format!("SELECT {keys}, {totals} FROM t WHERE {test} GROUP BY ALL"),
    }
}

#[test]
fn indexes_change_no_answer() {
    with_room(|| {
        let mut used = std::collections::BTreeSet::new();
        for seed in seeds(3) {
            let mut rng = Rng::with_seed(seed);
            let disk = Disk::default();
            let folder = tempfile::tempdir().unwrap();
            disk.wait(480_000 * HOUR);
            let ample = Resources::new(Some(1 << 28), Some(2), None);
            let scant = Resources { memory: 600_000, part_bytes: 60_000, ..ample.clone() };
            let mut client = Client::with(&disk, if seed % 3 == 2 { scant } else { ample });
            let layout =
                pick(&mut rng, &["", ", sort = 's, u'", ", partition_by = 'n', partitions = 3"]);
            client.rows(&format!("CREATE TABLE t ({COLUMNS}, d INT AS (n // 2)) WITH (time = 'ts', bucket = '7d', flush_rows = 20000 {layout})"));
            let mut indexes = vec![
                "inverted (n)",
                "inverted (d)",
                "inverted (b)",
                "range (x)",
                "range (p)",
                "range (ts)",
                "bloom (u)",
                "bloom (s)",
                "sorted (s)",
            ];
            let tree = format!(
                "star_tree (b, n, s, x, d) WITH (aggregates = 'sum(u), min(x), max(x), count(x), avg(p), max(ts), sum(d)', max_leaf_rows = {})",
                pick(&mut rng, &[1, 20, 10_000])
            );
            indexes.push(&tree);
            let mut parts = Vec::new();
            let mut start = 0;
            let mut expression = "n // 2";
            for round in 0..5 {
                let count = if (seed % 3, round) == (0, 0) {
                    35_000
                } else {
                    pick(&mut rng, &[0, 1, 300, 2_000])
                };
                parts.push(rows(&mut rng, count, start));
                client.rows(&format!("INSERT INTO t {}", parts[round]));
                start += count.min(2_000);
                for _ in 0..2 {
                    client.rows(&format!(
                        "CREATE INDEX ON t USING {}",
                        indexes.swap_remove(rng.usize(..indexes.len()))
                    ));
                }
                if rng.u8(..4) == 0 {
                    expression = pick(&mut rng, &["n % 5", "length(s)"]);
                    client.rows(&format!(
                        "ALTER TABLE t ALTER COLUMN d SET EXPRESSION AS ({expression})"
                    ));
                }
                // The fault stops some of these statements half way.
                disk.schedule(rng.usize(20..400), DiskEvent::Fault(DiskFault::Before));
                _ = client.run(pick(
                    &mut rng,
                    &["RELOAD TABLE t", "RELOAD TABLE t", "MAINTAIN TABLE t UNTIL '2024-01-11'"],
                ));
                disk.cancel();

                let file = folder.path().join("t.parquet").display().to_string();
                client.rows(&format!("COPY (SELECT *, ({expression})::INT AS d FROM ({}) all_rows(n, s, x, b, p, u, ts)) TO '{file}'", parts.join(" UNION ALL ")));
                for _ in 0..16 {
                    let query = query(&mut rng);
                    let expected = client.rows(&format!("WITH t AS (FROM '{file}') {query}"));
                    for is_on in [false, true] {
                        let found =
                            client.rows(&format!("SET thence.use_indexes = {is_on}; {query}"));
                        let differs =
                            found.iter().zip(&expected).find(|(line, other)| line != other);
                        assert_eq!(
                            (found.len(), differs),
                            (expected.len(), None),
                            "seed {seed}, round {round}, indexes {is_on}: {query}"
                        );
                    }
                    let plan = client.rows(&format!("EXPLAIN ANALYZE {query}")).concat();
                    used.extend(
                        ["inverted", "range", "bloom", "sorted", "star_tree"]
                            .into_iter()
                            .filter(|method| plan.contains(&format!("({method} on"))),
                    );
                }
            }
        }
        assert_eq!(used.len(), 5, "only {used:?} were used");
    });
}
