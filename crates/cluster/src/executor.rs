//! An executor for Ballista's scheduler. It takes one task at a time, which has all its threads and
//! memory.

use std::fs;
use std::fs::File;
use std::net::SocketAddr;
use std::path::Path;

use ballista_core::serde::protobuf::executor_grpc_server::ExecutorGrpcServer;
use ballista_core::serde::protobuf::{
    ExecutorRegistration, ExecutorResource, ExecutorSpecification, ExecutorStatus,
    ExecutorStoppedParams, HeartBeatParams, RegisterExecutorParams, executor_resource,
    executor_status,
};
use thence_error::{Error, ErrorKind, Result};
use thence_files::output::Scratch;
use thence_runtime::Resources;
use tokio_util::sync::CancellationToken;

use crate::dial::{Address, Link, rpc};
use crate::engine::ExecutorContext;
use crate::gate::{Gate, Security};
use crate::tasks::TaskService;
use crate::{HEARTBEAT, MESSAGE_BYTES, MISSED_HEARTBEATS, cluster_status, fetch, runtime};

/// The name of a file in an executor's folder, which is locked for as long as the executor lives.
const LOCK: &str = "executor.lock";

pub struct ExecutorSettings {
    pub scheduler: String,
    pub bind: SocketAddr,
    pub security: Option<Security>,
    /// The host name by which other machines reach this one.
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
        .filter(|entry| entry.file_name().to_string_lossy().starts_with("thence-"))
    {
        if File::open(folder.path().join(LOCK)).is_ok_and(|lock| lock.try_lock().is_ok()) {
            _ = fs::remove_dir_all(folder.path());
        }
    }
}

/// This executor, as its scheduler knows it.
struct Membership {
    scheduler: Link,
    registration: ExecutorRegistration,
}

impl Membership {
    fn new(scheduler: Link, id: String, address: Address) -> Self {
        let one_task = ExecutorResource { resource: Some(executor_resource::Resource::Vcores(1)) };
        let registration = ExecutorRegistration {
            id,
            host: Some(address.host),
            port: address.port.into(),
            grpc_port: address.port.into(),
            specification: Some(ExecutorSpecification { resources: vec![one_task] }),
            os_info: Some(Default::default()),
            ballista_protocol_version: ballista_core::BALLISTA_PROTOCOL_VERSION,
        };
        Self { scheduler, registration }
    }

    async fn join(&self) -> Result<()> {
        let request = RegisterExecutorParams { metadata: Some(self.registration.clone()) };
        rpc(self.scheduler.scheduler().register_executor(request)).await.map_err(|cause| {
            Error::new(ErrorKind::Io, format!("the scheduler has not taken this executor: {cause}"))
                .help("check that it can reach the host in --advertise")
        })?;
        self.beat(executor_status::Status::Active(String::new())).await
    }

    async fn beat(&self, status: executor_status::Status) -> Result<()> {
        let request = HeartBeatParams {
            executor_id: self.registration.id.clone(),
            metrics: Vec::new(),
            status: Some(ExecutorStatus { status: Some(status) }),
            metadata: Some(self.registration.clone()),
        };
        rpc(self.scheduler.scheduler().heart_beat_from_executor(request)).await.map(drop).map_err(
            |cause| {
                Error::new(ErrorKind::Io, format!("lost the scheduler: {cause}"))
                    .help("start it again, and then this executor")
            },
        )
    }

    /// Sends heartbeats, and returns only if the scheduler is lost.
    async fn stay(&self) -> Error {
        let mut missed = 0;
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            match self.beat(executor_status::Status::Active(String::new())).await {
                Ok(()) => missed = 0,
                Err(error) if missed + 1 == MISSED_HEARTBEATS => return error,
                Err(error) => {
                    missed += 1;
                    tracing::debug!(missed, "heartbeat failed: {}", error.message);
                }
            }
        }
    }

    async fn leave(&self) {
        _ = self.beat(executor_status::Status::Terminating(String::new())).await;
        let request = ExecutorStoppedParams {
            executor_id: self.registration.id.clone(),
            reason: "a signal".to_owned(),
        };
        _ = rpc(self.scheduler.scheduler().executor_stopped(request)).await;
    }
}

/// A new folder for shuffle files, and the lock that keeps it from being swept.
fn claim_folder(temp_dir: &Path) -> Result<(Scratch, File)> {
    sweep(temp_dir);
    let folder = Scratch::new(temp_dir)?;
    let failed = |cause| Error::io("start the executor", cause);
    let lock = File::create(folder.path("new")).map_err(failed)?;
    lock.lock().and_then(|()| fs::rename(folder.path("new"), folder.path(LOCK))).map_err(failed)?;
    Ok((folder, lock))
}

/// Runs an executor until `stop` is cancelled. Calls `is_up` with the executor's address, once the
/// scheduler has registered it.
pub fn executor(
    settings: ExecutorSettings,
    stop: &CancellationToken,
    is_up: impl FnOnce(&str),
) -> Result<()> {
    let runtime = runtime(2, 16 << 20)?;
    let ended = runtime.block_on(work(settings, stop, is_up));
    runtime.shutdown_background();
    ended
}

async fn work(
    settings: ExecutorSettings,
    stop: &CancellationToken,
    is_up: impl FnOnce(&str),
) -> Result<()> {
    let ExecutorSettings { scheduler, bind, security, advertise, resources, stack_bytes } =
        settings;
    let scheduler = Address::parse(&scheduler)?;
    let gate = Gate::bind(bind, security.as_ref()).await?;
    let dialer = gate.dialer.clone();
    if let Some((security, credentials)) = security.as_ref().zip(dialer.0.as_ref()) {
        credentials.trust.check(&security.identity, &advertise).map_err(|error| {
            error.help(
                "give --advertise a name that it has, and --tls-ca its authority; \
                 one that is its own authority needs basicConstraints=CA:FALSE",
            )
        })?;
    }
    cluster_status::ask_soon(&dialer, &scheduler, |answer| {
        answer.as_ref().is_err_and(|error| error.kind == ErrorKind::Io)
    })
    .await?;

    let (folder, _lock) = claim_folder(&resources.temp_dir)?;
    let address = Address { host: advertise, port: gate.address.port() };
    let name = address.to_string();
    let link = dialer.link(&scheduler)?;
    let executor_context = ExecutorContext {
        id: ballista_core::ids::new_instance_id(),
        name: name.clone(),
        folder: folder.root().to_string_lossy().into_owned(),
        dialer,
        resources,
        stack_bytes,
    };
    let membership = Membership::new(link.clone(), executor_context.id.clone(), address);
    let shuffles = fetch::route(executor_context.folder.clone());
    let tasks = TaskService::new(executor_context, link);
    let dismissed = tasks.dismissed.clone();
    let grpc = ExecutorGrpcServer::new(tasks).max_decoding_message_size(MESSAGE_BYTES);
    tokio::spawn(
        gate.serve(
            tonic::service::Routes::new(grpc).into_axum_router().route(fetch::PATH, shuffles),
        ),
    );

    membership.join().await?;
    is_up(&name);
    tokio::select! {
        lost = membership.stay() => Err(lost),
        () = dismissed.notified() => Err(
            Error::new(ErrorKind::Io, "the scheduler has given this executor up").help("start it again")
        ),
        () = stop.cancelled() => {
            _ = tokio::time::timeout(HEARTBEAT, membership.leave()).await;
            Ok(())
        }
    }
}
