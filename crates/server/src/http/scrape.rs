//! `GET /metrics`: the server's counters, and gauges that are read at each request.

use std::sync::Arc;

use axum::extract::State;
use prometheus::{IntCounterVec, IntGaugeVec, Opts, TextEncoder};
use thence_store::{Entry, Object, Tier};

use super::Api;
use super::replies::{Reply, reply};
use crate::metrics::WELL_FORMED;
use crate::running::ClientSession;

pub async fn get(State(api): State<Arc<Api>>, _authenticated: ClientSession) -> Reply {
    tokio::task::block_in_place(|| {
        let stored = api.server.context.database.stored()?;
        let text = encode(&api, stored.entries.all(Object::Table)).expect(WELL_FORMED);
        Ok(reply("text/plain; version=0.0.4; charset=utf-8", text))
    })
}

fn encode<'t>(api: &Api, tables: impl Iterator<Item = &'t Entry>) -> prometheus::Result<String> {
    let context = &api.server.context;
    let registry = context.metrics.registry()?;
    let gauges = |name: &str, help: &str, labels: &[&str]| {
        let gauges = IntGaugeVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(gauges.clone())).map(|()| gauges)
    };
    let gauge = |name, help, value: usize| {
        gauges(name, help, &[]).map(|only| only.with_label_values::<&str>(&[]).set(value as i64))
    };
    let counters = |name: &str, help: &str, labels: &[&str]| {
        let counters = IntCounterVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(counters.clone())).map(|()| counters)
    };

    let running = api.server.admission.running();
    gauge("thence_statements_running", "Statements that are running.", running)?;
    if let Some(bytes) = thence_runtime::resident_bytes() {
        gauge("process_resident_memory_bytes", "Resident memory.", bytes)?;
    }

    let connections = gauges("thence_connections", "Open connections.", &["port"])?;
    for (port, slots) in &api.ports {
        let open = context.settings.max_connections - slots.available_permits();
        connections.with_label_values(&[port]).set(open as i64);
    }

    let table_rows = gauges("thence_table_rows", "Rows in each tier.", &["table", "tier"])?;
    for table in tables {
        let Ok(manifest) = context.database.store.table(&table.folder).snapshot() else { continue };
        for tier in [Tier::Consuming, Tier::Realtime, Tier::Offline] {
            let segments = manifest.all().filter(|segment| segment.tier == tier);
            let rows = segments.map(|segment| segment.rows as i64).sum();
            table_rows.with_label_values(&[table.name.as_str(), tier.name()]).set(rows);
        }
    }

    let label = &["pipeline"];
    let failing =
        gauges("thence_pipeline_failing", "1 while a pipeline waits to try again.", label)?;
    let lag = gauges("thence_pipeline_lag", "Messages that it has yet to read.", label)?;
    let written = counters("thence_pipeline_rows_total", "Rows that it has written.", label)?;
    let late = counters("thence_pipeline_late_rows_total", "Rows that came too late.", label)?;
    for (name, status) in api.server.pipelines.all() {
        let pipeline = &[name];
        failing.with_label_values(pipeline).set((status.state == "retrying").into());
        if let Some(messages) = status.lag {
            lag.with_label_values(pipeline).set(messages as i64);
        }
        written.with_label_values(pipeline).inc_by(status.rows.written);
        late.with_label_values(pipeline).inc_by(status.rows.late);
    }
    TextEncoder::new().encode_to_string(&registry.gather())
}
