//! Ballista's executor. It takes one task at a time, which has all its threads and memory.

use std::fs::{self, File};
use std::net::{IpAddr, TcpListener};
use std::path::Path;
use std::sync::Arc;

use ballista_core::config::TaskSchedulingPolicy;
use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use thence_files::output::Scratch;
use thence_files::{Error, ErrorKind, Resources, Result};

use crate::engine::Home;
use crate::stage::Codec;
use crate::{MESSAGE_BYTES, census_soon, runtime};

/// In an executor's folder, and locked for as long as it lives.
const LOCK: &str = "executor.lock";

pub struct ExecutorSettings {
    pub scheduler: String,
    pub bind: IpAddr,
    /// The first of two, or 0 for any that are free.
    pub port: u16,
    /// What others call this machine.
    pub advertise: String,
    pub resources: Resources,
    pub stack_bytes: usize,
}

/// Removes the shuffle files of executors that were killed.
fn sweep(temp_dir: &Path) {
    for folder in fs::read_dir(temp_dir)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|own| own.file_name().to_string_lossy().starts_with("thence-"))
    {
        if File::open(folder.path().join(LOCK)).is_ok_and(|own| own.try_lock().is_ok()) {
            _ = fs::remove_dir_all(folder.path());
        }
    }
}

/// Works until a signal stops it. `is_up` is told its name, once the scheduler has it.
pub fn executor(
    settings: ExecutorSettings,
    is_up: impl FnOnce(&str) + Send + 'static,
) -> Result<()> {
    let ExecutorSettings { scheduler, bind, port, advertise, resources, stack_bytes } = settings;
    census_soon(&scheduler, Result::is_err)?;
    sweep(&resources.temp_dir);
    let (folder, failed) =
        (Scratch::new(&resources.temp_dir)?, |cause| Error::io("start the executor", cause));
    let lock = File::create(folder.path("new"))
        .and_then(|own| {
            own.lock()
                .and_then(|()| fs::rename(folder.path("new"), folder.path(LOCK)))
                .map(|()| own)
        })
        .map_err(failed)?;
    let free = [port, port.saturating_add(port.min(1))].map(|own| TcpListener::bind((bind, own)));
    let [flight, control] = free.map(|own| {
        own.and_then(|own| own.local_addr())
            .map(|own| own.port())
            .map_err(|cause| failed(cause).help("give --bind and --port another address"))
    });
    let (host, scheduler_port) = scheduler
        .rsplit_once(':')
        .and_then(|own| Some((own.0, own.1.parse().ok()?)))
        .expect("it has answered there");
    let name = format!("{advertise}:{}", flight.clone()?);
    let defaults = ExecutorProcessConfig::default();
    let home = Home {
        id: defaults.executor_id.clone(),
        name: name.clone(),
        folder: folder.root().to_string_lossy().into_owned(),
        resources,
        stack_bytes,
    };
    let config = ExecutorProcessConfig {
        bind_host: if bind.is_ipv6() { format!("[{bind}]") } else { bind.to_string() },
        external_host: Some(advertise),
        port: flight?,
        grpc_port: control?,
        scheduler_host: host.to_owned(),
        scheduler_port,
        vcores: 1,
        task_scheduling_policy: TaskSchedulingPolicy::PushStaged,
        work_dir: Some(home.folder.clone()),
        grpc_max_decoding_message_size: MESSAGE_BYTES as u32,
        grpc_max_encoding_message_size: MESSAGE_BYTES as u32,
        executor_heartbeat_interval_seconds: 1,
        memory_pool_size: Some(0),
        override_physical_codec: Some(Arc::new(Codec::default())),
        override_execution_engine: Some(Arc::new(home)),
        ..defaults
    };
    let health = config.health.clone();
    let ended = runtime(2, 16 << 20)?.block_on(async {
        tokio::spawn(async move {
            while !health.is_ready() {
                tokio::time::sleep(std::time::Duration::from_millis(10)).await;
            }
            is_up(&name);
        });
        start_executor_process(Arc::new(config)).await
    });
    drop(lock);
    ended.map_err(|cause| Error::new(ErrorKind::Io, format!("the executor has stopped: {cause}")))
}
