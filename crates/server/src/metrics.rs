//! The server's metrics, in Prometheus's text format.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use thence_error::{Result, lock};
use thence_store::{Object, Tier};
use tokio::sync::Semaphore;

use crate::Server;

const BUCKETS: [f64; 8] = [0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 30.0, f64::INFINITY];

#[derive(Clone, Default)]
struct Counts {
    /// The numbers of statements that failed and that succeeded.
    statements: [u64; 2],
    /// The number of statements that took at most each duration in `BUCKETS`.
    within: [u64; BUCKETS.len()],
    seconds: f64,
    ingested: u64,
    tasks: BTreeMap<(&'static str, bool), u64>,
}

pub struct Metrics {
    counts: Mutex<Counts>,
    /// The free connection slots of the Postgres port and of the HTTP port.
    slots: [Arc<Semaphore>; 2],
}

/// Returns the process's resident memory in bytes, if the system reports it.
pub fn resident() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    Some(status.split_once("VmRSS:")?.1.split_whitespace().next()?.parse::<usize>().ok()? << 10)
}

fn labels(pairs: &[(&str, &str)]) -> String {
    let pair = |(name, value): &(&str, &str)| {
        format!(
            "{name}=\"{}\"",
            value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n")
        )
    };
    format!("{{{}}}", pairs.iter().map(pair).collect::<Vec<_>>().join(","))
}

impl Metrics {
    pub fn new(slots: [Arc<Semaphore>; 2]) -> Self {
        Self { counts: Mutex::default(), slots }
    }

    pub fn statement(&self, taken: Duration, is_ok: bool) {
        let mut counts = lock(&self.counts);
        let seconds = taken.as_secs_f64();
        counts.statements[usize::from(is_ok)] += 1;
        counts.seconds += seconds;
        counts
            .within
            .iter_mut()
            .zip(BUCKETS)
            .for_each(|(count, upper_bound)| *count += u64::from(seconds <= upper_bound));
    }

    pub fn ingested(&self, rows: u64) {
        lock(&self.counts).ingested += rows;
    }

    pub fn task(&self, kind: &'static str, is_ok: bool) {
        *lock(&self.counts).tasks.entry((kind, is_ok)).or_default() += 1;
    }
}

pub fn text(server: &Server) -> Result<String> {
    let counts = lock(&server.metrics.counts).clone();
    let mut text = String::new();
    let mut family = |name: &str, kind: &str, help: &str, samples: Vec<(String, f64)>| {
        text += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
        samples.iter().for_each(|(rest, value)| text += &format!("{name}{rest} {value}\n"));
    };
    let one = |value: usize| vec![(String::new(), value as f64)];
    let outcome = |is_ok| ("outcome", if is_ok { "ok" } else { "error" });
    let statements = [true, false]
        .map(|is_ok| (labels(&[outcome(is_ok)]), counts.statements[usize::from(is_ok)] as f64));
    family(
        "thence_statements_total",
        "counter",
        "Statements and loads that have ended.",
        statements.into(),
    );
    let bucket = |(upper_bound, count): (f64, u64)| {
        (
            format!(
                "_bucket{}",
                labels(&[("le", &upper_bound.to_string().replace("inf", "+Inf"))])
            ),
            count as f64,
        )
    };
    let totals = [
        ("_sum".to_owned(), counts.seconds),
        ("_count".to_owned(), counts.within[BUCKETS.len() - 1] as f64),
    ];
    family(
        "thence_statement_seconds",
        "histogram",
        "How long they ran.",
        BUCKETS.into_iter().zip(counts.within).map(bucket).chain(totals).collect(),
    );
    family(
        "thence_statements_running",
        "gauge",
        "Statements that are running.",
        one(server.statements.running()),
    );
    family(
        "thence_posted_rows_total",
        "counter",
        "Rows acknowledged over HTTP.",
        one(counts.ingested as usize),
    );
    let open = |(name, slots): (&str, &Arc<Semaphore>)| {
        (
            labels(&[("port", name)]),
            (server.settings.max_connections - slots.available_permits()) as f64,
        )
    };
    family(
        "thence_connections",
        "gauge",
        "Open connections.",
        ["pg", "http"].into_iter().zip(&server.metrics.slots).map(open).collect(),
    );
    let tasks = counts
        .tasks
        .iter()
        .map(|(&(kind, is_ok), count)| (labels(&[("kind", kind), outcome(is_ok)]), *count as f64));
    family(
        "thence_tasks_total",
        "counter",
        "Tasks of maintenance that have ended.",
        tasks.collect(),
    );

    let mut rows = Vec::new();
    for entry in server.database.stored()?.entries.all(Object::Table) {
        let Ok(manifest) = server.database.store.table(&entry.folder).snapshot() else { continue };
        let count = |tier| {
            manifest
                .all()
                .filter(|segment| segment.tier == tier)
                .map(|segment| segment.rows as f64)
                .fold(0.0, |sum, rows| sum + rows)
        };
        rows.extend(
            [Tier::Consuming, Tier::Realtime, Tier::Offline].map(|tier| {
                (labels(&[("table", &entry.name), ("tier", tier.name())]), count(tier))
            }),
        );
    }
    family("thence_table_rows", "gauge", "Rows in each tier.", rows);
    let pipelines = server.pipelines.all();
    let each = |value: fn(&thence_engine::tables::Status) -> Option<u64>| {
        pipelines
            .iter()
            .filter_map(|(name, status)| {
                Some((labels(&[("pipeline", name)]), value(status)? as f64))
            })
            .collect()
    };
    family(
        "thence_pipeline_failing",
        "gauge",
        "1 while a pipeline waits to try again.",
        each(|status| Some((status.state == "retrying").into())),
    );
    family(
        "thence_pipeline_lag",
        "gauge",
        "Messages that it has yet to read.",
        each(|status| status.lag),
    );
    family(
        "thence_pipeline_rows_total",
        "counter",
        "Rows that it has written.",
        each(|status| Some(status.rows[1])),
    );
    family(
        "thence_pipeline_late_rows_total",
        "counter",
        "Rows that came too late.",
        each(|status| Some(status.rows[2])),
    );
    family(
        "process_resident_memory_bytes",
        "gauge",
        "Resident memory.",
        resident().map(one).unwrap_or_default(),
    );
    Ok(text)
}
