//! Operators spill when their own memory, or the pool that they share with other jobs, runs out.

use thence_runtime::Resources;
use thence_simulation::Disk;

use crate::client::{Client, with_room};

const ROWS: &str = "WITH t AS (SELECT i, i * 7919 % 20011 AS k FROM range(20000) r(i))";

/// One query for each operator that can spill. Each gives a few rows that depend on all of `t`.
const QUERIES: [&str; 5] = [
    "FROM (FROM t ORDER BY k) OFFSET 19997",
    "SELECT sum(k * n) FROM (SELECT k, max(i) AS n FROM t GROUP BY k)",
    "SELECT sum(a.i * b.k) FROM t a JOIN t b ON a.i = b.k",
    "SELECT sum(a.i * b.i) FROM t a ASOF JOIN t b ON a.i % 50 = b.i % 50 AND a.k > b.k",
    "SELECT sum(i * n) FROM (SELECT i, rank() OVER (PARTITION BY i % 50 ORDER BY k) AS n FROM t)",
];

fn ample() -> Resources {
    Resources::new(Some(1 << 30), Some(2), None)
}

/// Resources with so little memory that small tables spill.
pub fn scant() -> Resources {
    Resources { memory: 200_000, workers: 3, part_bytes: 20_000, ..ample() }
}

/// Returns a query's rows, and whether it spilled.
fn run(query: &str, resources: Resources) -> (Vec<String>, bool) {
    let pool = resources.memory_pool.clone();
    let reserved = pool.reserved_bytes();
    let rows = Client::with(&Disk::default(), resources).rows(&format!("{ROWS} {query}"));
    assert_eq!(pool.reserved_bytes(), reserved, "{query} keeps memory");
    (rows, pool.spilled_bytes() > 0)
}

#[test]
fn each_operator_spills_with_little_memory_and_beside_a_job_that_fills_the_pool() {
    with_room(|| {
        for query in QUERIES {
            let (expected, has_spilled) = run(query, ample());
            assert!(!expected.is_empty() && !has_spilled, "{query}");
            assert_eq!(run(query, scant()), (expected.clone(), true), "{query}");

            let shared = ample();
            let _other_job = shared.reservation().with_size(shared.memory);
            assert_eq!(run(query, shared), (expected, true), "{query}");
        }
    });
}

#[test]
fn one_keys_versions_spill_in_every_kind_of_as_of_join() {
    let withdrawn = "CREATE SOURCE r FROM (
            SELECT i, 0 AS one, i * 7919 % 9001 AS known, i % 40 AS event, i % 7 = 0 AS gone
            FROM range(20000) r(i))
        WITH (key = 'one', known = 'known', event = 'event', deleted = 'gone');";
    let joins = [
        "t b ON a.k >= b.k // 3 AND a.i % 7 <> b.i % 7",
        "t b ON a.k <= b.k // 3 AND a.i % 7 <> b.i % 7",
        "t b ON nearest(a.k, b.k // 3 * 3) AND a.i % 7 <> b.i % 7",
        "t b ON a.k > b.k LATEST BY b.k // 100, b.i % 9",
        "t b ON a.k > b.k AND a.i % 70 = b.i % 70 + 0 * a.k WITHIN 50",
        "r b ON a.i * 0 = b.one AND a.k >= b.known",
    ];
    with_room(move || {
        for join in joins {
            let rows = |resources| {
                let mut client = Client::with(&Disk::default(), resources);
                client.rows(withdrawn);
                let left = "(FROM t WHERE i % 9 = 0)";
                client.rows(&format!("{ROWS} SELECT a.i, b.i FROM {left} a ASOF LEFT JOIN {join}"))
            };
            assert_eq!(rows(scant()), rows(ample()), "{join}");
        }
    });
}
